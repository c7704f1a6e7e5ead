"""The CPU baselines. They need no GPU and no nvcc."""

import os
from ctypes import c_int, c_int64, c_void_p

import torch
from torch import Tensor

from cuda_reference.build import cpu_library
from cuda_reference.checks import check_count, check_operands


def cpu_gemm(a: Tensor, b: Tensor, *, threads: int = 1) -> Tensor:
    """Return ``a @ b`` from the C++ triple loop, for float32 or float16 matrices on the CPU.

    The rows are divided among ``threads`` threads, or one for each CPU if that is fewer. Sums are
    float32. There is no backward pass, so a matrix that requires grad is an error in grad mode.
    """
    check_operands("cpu_gemm", "cpu", a, b)
    check_count("cpu_gemm", "threads", threads)
    (m, k), n = a.shape, b.shape[1]
    a32, b32 = (x.resolve_neg().float().contiguous() for x in (a, b))
    out = a32.new_empty(m, n)
    cpu_library().cpu_gemm(
        *(c_void_p(x.data_ptr()) for x in (a32, b32, out)),
        *(c_int64(size) for size in (m, n, k)),
        c_int(min(threads, os.cpu_count() or 1)),
    )
    return out.to(a.dtype)


def python_gemm(a: Tensor, b: Tensor) -> Tensor:
    """Return ``a @ b`` from the triple loop in pure Python. Only for tiny matrices."""
    check_operands("python_gemm", "cpu", a, b)
    (m, k), n = a.shape, b.shape[1]
    a_rows, b_rows = a.tolist(), b.tolist()
    out = [[0.0] * n for _ in range(m)]
    for row in range(m):
        for col in range(n):
            for i in range(k):
                out[row][col] += a_rows[row][i] * b_rows[i][col]
    return torch.tensor(out, dtype=a.dtype, device=a.device).reshape(m, n)
