"""Benchmarks. `python -m perf.sweep --list` shows what there is."""
