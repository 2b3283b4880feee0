"""The LM head and its cross-entropy as one op that never holds the full logits. `pymmperf.loss` is its front."""

DEFAULT_WORKSPACE_BYTES = 256 << 20
