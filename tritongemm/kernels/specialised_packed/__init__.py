"""Quantised weights with many rows of input, on sm_90: warpgroups decode while others multiply.

As `packed` does, it computes outᵀ = W @ xᵀ, so that W is decoded in the registers that the MMA
reads. Within this folder a tile's rows are the weight's, and its columns are the rows of x.
"""
