"""How models make and describe their parameters."""
