"""Report the versions, the GPUs, their kernels and the tuning store."""

import argparse
import platform
import sys
from collections.abc import Iterator

import torch
import triton

import tritongemm
from tritongemm.compat.interpreter import INTERPRETING
from tritongemm.kernels import KERNELS
from tritongemm.runtime import devices
from tritongemm.runtime.launching import native
from tritongemm.tuning import folder, store


def report() -> Iterator[str]:
    yield f"tritongemm {tritongemm.__version__}"
    versions = f"torch {torch.__version__}, Triton {triton.__version__}, CUDA {torch.version.cuda}"
    yield f"{versions}, Python {platform.python_version()}"
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not (gpus or INTERPRETING):
        yield "No GPU: calls go to torch, unless TRITON_INTERPRET=1 is set."
    for device in [torch.device("cpu")] if INTERPRETING else gpus:
        if reason := devices.why_unsupported(device):
            yield f"{device}: no kernel for {reason}"
            continue
        gpu = devices.describe(device)
        memory = f"{gpu.shared_bytes // 1024} KB of shared memory"
        yield f"{device}: {gpu.name}, sm_{gpu.arch}, {gpu.sms} SMs, {memory}"
        usable = [x.name for x in KERNELS.values() if x.multiplies and x.runs_on(gpu)]
        yield f"  Kernels: {', '.join(usable)}; {'no ' * bool(devices.why_no_fp8(device))}fp8"
    why_python = native.why_not_in_use()
    yield f"Runner: Python, because {why_python}" if why_python else "Runner: C++"
    sizes = [file.stat().st_size for file in store.files()]
    yield f"Tuning store: {folder.path()} ({len(sizes)} entries, {sum(sizes)} bytes)"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tritongemm", description=__doc__)
    parser.add_argument(
        "--clear-cache", action="store_true", help="remove the store's entries, and no other file"
    )
    try:
        if parser.parse_args(argv).clear_cache:
            print(f"Removed {store.clear()} entries from {folder.path()}")
        else:
            print(*report(), sep="\n")
    except OSError as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
