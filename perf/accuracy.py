"""`python -m perf.accuracy`: the error of each float32 precision on three kinds of data."""

import sys
from collections.abc import Callable

import pandas as pd
import torch
from torch import Tensor

import tritongemm

SIZE = 4096
DATA: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": lambda x: x,
    "positive": torch.abs,
    "wide range": lambda x: x * torch.empty_like(x).uniform_(-30, 30).exp2(),
}


def errors(a: Tensor, b: Tensor) -> dict[str, float]:
    """‖result − exact‖ / ‖exact‖."""
    results = {}
    for precision in "ieee", "tf32":
        torch.backends.cuda.matmul.fp32_precision = precision
        results[f"torch, {precision}"] = a @ b
    for precision in "ieee", "bf16x6", "fp16x3", "tf32":
        results[precision] = tritongemm.matmul(a, b, precision=precision)
    exact = a.double() @ b.double()
    return {name: ((x - exact).norm() / exact.norm()).item() for name, x in results.items()}


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("perf.accuracy: needs a GPU, since it measures the tensor cores' arithmetic")
    torch.manual_seed(0)
    operands = torch.randn(2, SIZE, SIZE, device="cuda")
    with tritongemm.options(strict=True):
        table = pd.DataFrame({name: errors(*make(operands)) for name, make in DATA.items()})
    print(f"{torch.cuda.get_device_name()}, {SIZE}³, relative error against float64")
    print(table.to_string(float_format="{:.1e}".format))


if __name__ == "__main__":
    main()
