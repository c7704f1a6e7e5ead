"""Print Nsight Compute's hardware counters for the ladder's rungs and their peers.

Needs ``ncu`` on PATH, and permission to read the GPU's performance counters.
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch

import tritongemm
from cuda_reference import HOPPER_KERNELS, gemm
from cuda_reference.gpu import VECTOR_BYTES
from cuda_reference.rungs import HOPPER
from perf import arguments
from tritongemm.spec.config import Config

Multiply = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Counter(NamedTuple):
    metric: str
    unit: float = 1  # How many of the metric's base units make one of the table's.


SECTOR_BYTES = 32
PEAK = "avg.pct_of_peak_sustained_elapsed"
CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared"
COUNTERS = {
    "time (ms)": Counter("gpu__time_duration.sum", unit=1e6),
    "DRAM read (MB)": Counter("dram__bytes_read.sum", unit=1e6),
    "DRAM written (MB)": Counter("dram__bytes_write.sum", unit=1e6),
    "L2 read by the SMs (MB)": Counter(
        "lts__t_sectors_srcunit_tex_op_read.sum", 1e6 / SECTOR_BYTES
    ),
    "global load requests (M)": Counter("l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum", 1e6),
    "global load sectors (M)": Counter("l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum", 1e6),
    "bank conflicts, loads (M)": Counter(f"{CONFLICTS}_op_ld.sum", unit=1e6),
    "bank conflicts, stores (M)": Counter(f"{CONFLICTS}_op_st.sum", unit=1e6),
    "load/store issue (%)": Counter(f"sm__inst_executed_pipe_lsu.{PEAK}"),
    "load/store data path (%)": Counter(f"l1tex__data_pipe_lsu_wavefronts.{PEAK}"),
    "FMA units (%)": Counter(f"sm__pipe_fma_cycles_active.{PEAK}"),
    "tensor cores (%)": Counter(f"sm__pipe_tensor_cycles_active.{PEAK}"),
    "registers per thread": Counter("launch__registers_per_thread"),
}


def in_triton(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """tritongemm's kernel with the tile of the Hopper rungs."""
    config = Config("persistent", block_m=128, block_n=256, block_k=64, stages=4, warps=8)
    return tritongemm.plan(a, b, config=config)(a, b)


def providers(dtype: str) -> dict[str, Multiply]:
    """The scalar rungs in float32, and those on tensor cores in float16."""

    def rungs(*names: str) -> dict[str, Multiply]:
        return {name: partial(gemm, kernel=name) for name in names}

    if dtype == "float16" and torch.cuda.get_device_capability() == HOPPER:
        return {**rungs("tensor_core", *HOPPER_KERNELS), "Triton": in_triton, "cuBLAS": torch.mm}
    if dtype == "float16":
        return {**rungs("tensor_core"), "cuBLAS": torch.mm}
    return {
        **rungs("naive"),
        **{f"shared {tile}": partial(gemm, kernel="shared", tile=tile) for tile in (16, 32)},
        **rungs("unrolled", "register_tiled", "vectorized", "double_buffered"),
        "cuBLAS": torch.mm,
    }


def run_providers(size: int, dtype: str) -> None:
    """Run each provider once to warm up, and once with the profiler on."""
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    a, b = torch.randn(2, size, size, device="cuda", dtype=getattr(torch, dtype))
    for provider in providers(dtype).values():
        provider(a, b)
        with torch.cuda.profiler.profile():
            provider(a, b)
            torch.cuda.synchronize()


def profile(size: int, dtype: str) -> str:
    """Run this module again under ncu, and return what that prints."""
    metrics = ",".join(counter.metric for counter in COUNTERS.values())
    options = "--clock-control none --profile-from-start off --csv --page raw --print-units base"
    worker = [
        sys.executable,
        "-m",
        "perf.counters",
        "--worker",
        f"--size={size}",
        f"--dtype={dtype}",
    ]
    command = ["ncu", *options.split(), "--metrics", metrics, *worker]
    in_english = os.environ | {"LC_ALL": "C"}  # Or its numbers could have decimal commas.
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=in_english)
    if result.returncode != 0:
        sys.exit(f"ncu failed:\n{result.stdout}")
    return result.stdout


def tabulate(report: str, names: list[str]) -> pd.DataFrame:
    """Turn ncu's log lines, header, row of units and row for each kernel into the table."""
    csv = "\n".join(line for line in report.splitlines() if line.startswith('"'))
    if not csv:
        sys.exit(f"ncu profiled no kernel:\n{report}")
    kernels = pd.read_csv(io.StringIO(csv), skiprows=[1], thousands=",")
    if len(kernels) != len(names):
        ran = "\n".join(kernels["Kernel Name"])
        sys.exit(f"expected one kernel for each provider; try another --size. These ran:\n{ran}")
    kernels.index = pd.Index(names)
    return pd.DataFrame({row: kernels[x.metric] / x.unit for row, x in COUNTERS.items()}).T


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.counters", description=__doc__)
    parser.add_argument("--size", type=int, default=4096, help="M = N = K (default: %(default)s)")
    parser.add_argument(
        "--dtype",
        type=arguments.dtype,
        choices=("float32", "float16"),
        default="float32",
        help="float32 (the default) for the scalar rungs, float16 for those on tensor cores",
    )
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    vector = VECTOR_BYTES // getattr(torch, args.dtype).itemsize
    if args.size < vector or args.size % vector:
        # Other sizes are padded, and the copies would be profiled along with the kernels.
        parser.error(f"--size must be a positive multiple of {vector}, not {args.size}")
    if not torch.cuda.is_available():
        sys.exit("perf.counters needs a CUDA GPU, and torch finds none")
    if shutil.which("ncu") is None:
        sys.exit("cannot find ncu: install Nsight Compute and put it on PATH")

    if args.worker:
        run_providers(args.size, args.dtype)
    else:
        table = tabulate(profile(args.size, args.dtype), names=list(providers(args.dtype)))
        print(f"{torch.cuda.get_device_name()}, {args.dtype}, {args.size}³")
        print(table.to_string(float_format="{:.2f}".format))


if __name__ == "__main__":
    main()
