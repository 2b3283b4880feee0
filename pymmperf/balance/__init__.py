"""Sharing work evenly among ranks."""
