"""MindSpeed-MM's and VILA's names and signatures, as adapters over the package's own functions."""

from pymmperf.compat._host import configure

__all__ = ["configure"]
