"""`override()`: our kernels under torch's own matrix products."""
