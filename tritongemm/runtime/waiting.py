"""`wait()`: finishes what no call has waited for."""

import torch

from tritongemm.runtime import background, cache, devices
from tritongemm.runtime.compiling import workers
from tritongemm.runtime.launching import native
from tritongemm.tuning import timing


def wait() -> None:
    """Finish all pending compiling and tuning, and the C++ runner's build, with a progress bar.

    Afterwards no problem that has been seen so far is left to torch for want of a kernel, and
    those that are worth timing have been timed.
    """
    from tqdm import tqdm

    pending = [x for x in cache.executables() if x.is_pending]
    if pending and not timing.is_possible():
        raise RuntimeError("wait: kernels cannot be timed during graph capture")
    build = native.start(build=True) if torch.cuda.is_available() else None
    total = len(pending) + bool(build)
    with tqdm(desc="tritongemm", total=total, leave=False, disable=not total) as progress:
        if build:
            workers.hurry([build])
        for executable in pending:
            with devices.selected(executable.problem.device):
                executable.finish()
            progress.update()
        workers.finish()
        if build:
            native.start(build=False)
            progress.update()
    workers.forget_ended()
    background.passing_by.clear()
    if pending:
        native.clear()
