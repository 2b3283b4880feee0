"""Collectives on ragged data, built from operations that gloo, NCCL and HCCL all have."""

from pymmperf.comm.route import Route
from pymmperf.comm.sizes import SizeExchange

__all__ = ["Route", "SizeExchange"]
