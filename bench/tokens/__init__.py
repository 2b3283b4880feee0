"""`patch_model(model, balance_tokens=True)` beside stock and its peers, on models with real shares of work."""
