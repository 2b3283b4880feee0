"""The patch for stock transformers models."""

from pymmperf.integrations.transformers.family import ModelFamily
from pymmperf.integrations.transformers.handle import PatchHandle
from pymmperf.integrations.transformers.patch import patch_model

__all__ = ["ModelFamily", "PatchHandle", "patch_model"]
