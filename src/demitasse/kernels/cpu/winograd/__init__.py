"""3x3 convolution by Winograd's transform.

A *square* of outputs is made from a *patch* of pixels that is two wider. Floats take F(4x4): 36
products for 16 outputs, where the plain sum has 144. Integers take F(2x2), which is exact: 16 for
4, where it has 36.
"""
