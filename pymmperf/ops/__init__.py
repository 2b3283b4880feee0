"""The hot paths. Each has its argument checks, its autograd and its pure-Python fallback here."""
