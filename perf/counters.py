"""Print Nsight Compute's hardware counters for the main float32 rungs and for cuBLAS.

Needs ``ncu`` on PATH, and permission to read the GPU's performance counters.
"""

import argparse
import io
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import pandas as pd
import torch

from cuda_reference import gemm

PROVIDERS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "naive": partial(gemm, kernel="naive"),
    "shared 16": partial(gemm, kernel="shared", tile=16),
    "shared 32": partial(gemm, kernel="shared", tile=32),
    "unrolled": partial(gemm, kernel="unrolled"),
    "register_tiled": partial(gemm, kernel="register_tiled"),
    "vectorized": partial(gemm, kernel="vectorized"),
    "double_buffered": partial(gemm, kernel="double_buffered"),
    "cuBLAS": torch.mm,
}

# Each row of the table: the metric, and how many of its base units make one of the row's.
PEAK = "avg.pct_of_peak_sustained_elapsed"
ROWS = {
    "time (ms)": ("gpu__time_duration.sum", 1e6),
    "DRAM read (MB)": ("dram__bytes_read.sum", 1e6),
    "DRAM written (MB)": ("dram__bytes_write.sum", 1e6),
    "global load requests (M)": ("l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum", 1e6),
    "global load sectors (M)": ("l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum", 1e6),
    "bank conflicts, loads (M)": ("l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld.sum", 1e6),
    "bank conflicts, stores (M)": ("l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_st.sum", 1e6),
    "load/store issue (%)": (f"sm__inst_executed_pipe_lsu.{PEAK}", 1),
    "load/store data path (%)": (f"l1tex__data_pipe_lsu_wavefronts.{PEAK}", 1),
    "FMA units (%)": (f"sm__pipe_fma_cycles_active.{PEAK}", 1),
    "registers per thread": ("launch__registers_per_thread", 1),
}


def run_providers(size: int) -> None:
    """Run each provider once to warm up, and once with the profiler on."""
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    a, b = torch.randn(2, size, size, device="cuda")
    for provider in PROVIDERS.values():
        provider(a, b)
        with torch.cuda.profiler.profile():
            provider(a, b)
            torch.cuda.synchronize()


def profile(size: int) -> str:
    """Run this module again under ncu, and return what that prints."""
    metrics = ",".join(metric for metric, _ in ROWS.values())
    options = "--clock-control none --profile-from-start off --csv --page raw --print-units base"
    worker = [sys.executable, "-m", "perf.counters", "--worker", "--size", str(size)]
    command = ["ncu", *options.split(), "--metrics", metrics, *worker]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        sys.exit(f"ncu failed:\n{result.stdout}")
    return result.stdout


def tabulate(report: str) -> pd.DataFrame:
    """Turn ncu's log lines, header, row of units and row for each kernel into the table."""
    csv = "\n".join(line for line in report.splitlines() if line.startswith('"'))
    kernels = pd.read_csv(io.StringIO(csv), skiprows=[1], thousands=",")
    if len(kernels) != len(PROVIDERS):
        names = "\n".join(kernels["Kernel Name"])
        sys.exit(f"expected one kernel for each provider; try another --size. These ran:\n{names}")
    kernels.index = pd.Index(PROVIDERS)
    return pd.DataFrame({row: kernels[metric] / unit for row, (metric, unit) in ROWS.items()}).T


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.counters", description=__doc__)
    parser.add_argument("--size", type=int, default=4096, help="M = N = K (default: %(default)s)")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.size < 4 or args.size % 4:
        # Other sizes are padded, and the copies would be profiled along with the kernels.
        parser.error(f"--size must be a positive multiple of 4, not {args.size}")
    if not torch.cuda.is_available():
        sys.exit("perf.counters needs a CUDA GPU, and torch finds none")
    if shutil.which("ncu") is None:
        sys.exit("cannot find ncu: install Nsight Compute and put it on PATH")

    if args.worker:
        run_providers(args.size)
    else:
        table = tabulate(profile(args.size))
        print(f"{torch.cuda.get_device_name()}, float32, {args.size}³")
        print(table.to_string(float_format="{:.2f}".format))


if __name__ == "__main__":
    main()
