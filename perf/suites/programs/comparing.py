"""Sends requests to programs in other processes, and compares our responses with torch's."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from pathlib import Path

from tqdm import tqdm

from perf.measuring.processes import new_process
from perf.measuring.rows import OURS, Row
from perf.suites.programs import serving
from perf.suites.programs.serving import Response


def with_empty_caches(folder: Path) -> Executor:
    """Return a process whose tuning store and compilers' caches are new, and lie in `folder`."""
    caches = {
        "TRITONGEMM_CACHE_DIR": folder / "ours",
        "TRITON_CACHE_DIR": folder / "triton",
        "TORCHINDUCTOR_CACHE_DIR": folder / "inductor",
    }
    for cache in caches.values():
        cache.mkdir(parents=True)
    return new_process(**{variable: str(cache) for variable, cache in caches.items()})


def serve(process: Executor, lengths: Sequence[int]) -> list[Response]:
    return [process.submit(serving.serve, length).result() for length in lengths]


def serve_after(
    process: Executor, start: Callable[[], float], lengths: Sequence[int]
) -> list[Response]:
    """Call `start` in the process, and then serve. Its seconds count toward the first request."""
    seconds = process.submit(start).result()
    first, *rest = serve(process, lengths)
    return [first._replace(seconds=seconds + first.seconds), *rest]


def compared(program: str, phase: str, theirs: list[Response], ours: list[Response]) -> list[Row]:
    """Return torch's row and ours for one phase. The times are sums over the requests."""
    rows: list[Row] = []
    for name, responses in ("torch", theirs), (OURS, ours):
        seconds = sum(response.seconds for response in responses)
        named = {"case": phase, "dtype": f"bfloat16 {program}", "provider": name}
        rows.append(named | {"s": seconds, "requests/s": len(responses) / seconds})
    lost = [y.seconds - x.seconds for x, y in zip(theirs, ours, strict=True)]
    ratio = rows[0]["s"] / rows[1]["s"]
    rows[1] |= {
        "ratio": ratio,
        "lost s": sum(lost),
        "most lost s": max(lost),
        **serving.check(theirs, ours),
        "detail": "lost " + " ".join(f"{seconds:.2f}" for seconds in lost),
    }
    # The suite is long, so a run that is cut short should have shown something.
    tqdm.write(f"{program}, {phase}: ratio {ratio:.3f}, {rows[1]['detail']} s", file=sys.stderr)
    return rows
