"""The back-end flag, and building, checking and loading native code."""
