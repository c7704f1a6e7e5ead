"""Measuring the GPU memory that a call takes."""

import gc

import torch


def with_peak(call):
    """The result, and the most that was allocated for it at once."""
    gc.collect()  # An earlier test's garbage, freed during the call, would hide as much.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return call(), torch.cuda.max_memory_allocated() - before
