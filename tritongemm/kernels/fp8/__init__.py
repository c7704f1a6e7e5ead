"""The passes that round a matrix to fp8, with a scale for each row or for each column.

The fp8 tensor cores read both operands along K, and a scale must be constant along K. So a matrix
that is summed along its rows in one product, and along its columns in another, needs two copies.
"""
