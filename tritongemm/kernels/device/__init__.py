"""The Triton functions that kernels share, each beside the Python that makes its arguments.

Triton turns the constants in a tuple into tensors when the tuple is assigned or returned. So the
named tuples here are only ever passed on as arguments.
"""
