"""The kernels of `linear_cross_entropy`, besides its products. docs/loss.md has the method.

In all of them a target of -1 marks an ignored token, and the soft cap is the call's first number.
The matrices are row-major. Their columns past the vocabulary are padding, and are written as zeros.
"""
