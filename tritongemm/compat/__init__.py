"""Shims for every private or version-dependent API of torch and Triton that the package uses."""
