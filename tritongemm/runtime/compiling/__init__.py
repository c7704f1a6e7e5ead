"""Compiling the binaries that launches need, in this process or in worker processes."""
