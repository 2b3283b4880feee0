"""The patch for stock transformers models."""

from pymmperf.integrations.transformers.patch import patch_model

__all__ = ["patch_model"]
