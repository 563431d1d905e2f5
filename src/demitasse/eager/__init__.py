"""The NumPy front: operators that run at once, on NumPy arrays."""
