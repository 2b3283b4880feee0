"""Adapters for other libraries. None imports its library until it is used."""
