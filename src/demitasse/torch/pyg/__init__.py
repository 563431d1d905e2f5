"""Our operators behind PyTorch Geometric. Nothing here imports it before its user does."""
