"""Autotuned matrix multiplication for PyTorch, written in Triton."""

from tritongemm import nn, old_paths, wiring
from tritongemm.models.accelerate.handle import accelerate
from tritongemm.models.override.handle import override
from tritongemm.models.pretrained.loading import from_pretrained
from tritongemm.models.quantized_model import dequantize
from tritongemm.ops.dense import addmm, baddbmm, bmm, matmul, mm
from tritongemm.ops.epilogue import epilogue
from tritongemm.ops.grouped import grouped_mm
from tritongemm.ops.linear import gated_linear, linear
from tritongemm.ops.log_probs import linear_log_probs
from tritongemm.ops.loss import linear_cross_entropy
from tritongemm.ops.moe import moe
from tritongemm.ops.plans import plan
from tritongemm.ops.scaled import scaled_mm
from tritongemm.quantized.weight import QuantizedWeight, quantize
from tritongemm.runtime.settings import options
from tritongemm.runtime.statistics import stats
from tritongemm.runtime.waiting import wait

__version__ = "0.3.0"

__all__ = [
    "QuantizedWeight",
    "accelerate",
    "addmm",
    "baddbmm",
    "bmm",
    "dequantize",
    "epilogue",
    "from_pretrained",
    "gated_linear",
    "grouped_mm",
    "linear",
    "linear_cross_entropy",
    "linear_log_probs",
    "matmul",
    "mm",
    "moe",
    "nn",
    "options",
    "override",
    "plan",
    "quantize",
    "scaled_mm",
    "stats",
    "wait",
]

# A pickle names a function or a class by its module. With the public path there, files stay valid
# when the source moves.
for _name in set(__all__) - {"nn"}:
    globals()[_name].__module__ = __name__

old_paths.install()
wiring.connect()
