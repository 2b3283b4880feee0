"""Collectives on ragged data, built from operations that gloo, NCCL and HCCL all have."""
