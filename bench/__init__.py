"""Benchmarks of pymmperf's ops beside their peers: `python -m bench --help`."""
