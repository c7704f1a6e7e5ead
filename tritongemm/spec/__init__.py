"""Frozen data that says what is computed, where and how. There is no Triton in it."""
