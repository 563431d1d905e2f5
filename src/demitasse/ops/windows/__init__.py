"""Operators that slide a window: convolution, pooling, upsampling and columns."""
