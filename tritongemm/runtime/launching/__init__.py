"""Handing a program to the CUDA driver, from Python or from C++, or to Triton's interpreter."""
