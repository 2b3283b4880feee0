"""Collectives on ragged data, built from operations that gloo, NCCL and HCCL all have."""

from pymmperf.distributed.route import Route
from pymmperf.distributed.sizes import SizeExchange

__all__ = ["Route", "SizeExchange"]
