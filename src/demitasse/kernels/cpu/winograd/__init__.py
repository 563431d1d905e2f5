"""3x3 convolution by Winograd's F(4x4): 36 products for 16 outputs, where the plain sum has 144.

A *square* of 4 x 4 outputs is made from a *patch* of 6 x 6 pixels.
"""
