"""What a call costs besides its main loop: the other passes, and the host's time."""

from typing import Any

import numpy as np

from tritongemm.kernels import KERNELS, copies
from tritongemm.rewrites import repack, split_k
from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem

# The host's time for a call, and for each launch of it with its workspace.
HOST_CALL_SECONDS, HOST_LAUNCH_SECONDS = 6e-6, 7e-6
HOST_WRAPPER_SECONDS = 5e-6  # The host's time to take a quantised weight apart.
EAGER_SHARE = 0.25  # The weight of eager callers, against those that replay a CUDA graph.


def other_passes(problem: Problem, config: Config) -> list[int]:
    """Return the bytes that each launch before or after the product moves."""
    moved = [split_k.workspace_bytes(problem, config.splits)] if config.splits > 1 else []
    if config.repack:
        moved += [copies.bytes_worth(x.source, x.target) for x in repack.moves(problem)]
    return moved + KERNELS[config.kernel].passes(problem)


def waited_seconds(problem: Problem, on_gpu: Any, launches: Any) -> Any:
    """Return a weighted mean of what a graph and an eager caller wait for. It takes arrays too.

    An eager caller waits for the host or the GPU, whichever is slower. One config serves both, so
    that a graph's replay has the bits of the eager call.
    """
    on_host = HOST_CALL_SECONDS + HOST_LAUNCH_SECONDS * launches
    on_host += HOST_WRAPPER_SECONDS if problem.b.packing else 0
    return on_gpu ** (1 - EAGER_SHARE) * np.maximum(on_gpu, on_host) ** EAGER_SHARE


def passes_seconds(problem: Problem, launches: Any, moved_bytes: Any) -> Any:
    costs = problem.device.costs
    return launches * costs.pass_launch_seconds + moved_bytes / costs.copy_rate
