"""The paths that stored files name, for what has since moved.

A pickle names a function or a class by its module. Each module here stands in for one that is gone,
and imports the new one only when a file asks for one of its names.
"""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple


class Moved(NamedTuple):
    """The names that an old module had, and the module that has them now."""

    module: str
    names: str  # The names are separated by spaces.


# New files also name this old path, so that every release can read them with `weights_only=True`.
WEIGHT_MODULE = "tritongemm.ops.weight"

OLD_PATHS = {
    "tritongemm.functional": Moved(
        "tritongemm", "addmm baddbmm bmm gated_linear grouped_mm linear matmul mm scaled_mm"
    ),
    "tritongemm.problem": Moved("tritongemm.spec.config", "Config"),
    "tritongemm.ops.loss.function": Moved("tritongemm", "linear_cross_entropy"),
    WEIGHT_MODULE: Moved(
        "tritongemm.quantized.weight", "QuantizedWeight load_quantized_weight quantize"
    ),
    "tritongemm.models.accelerate": Moved("tritongemm", "accelerate"),
    "tritongemm.models.override": Moved("tritongemm", "override"),
    "tritongemm.models.pretrained": Moved("tritongemm", "from_pretrained"),
    "tritongemm.models.quantizer": Moved(
        "tritongemm.models.pretrained.quantizer", "QuantizationConfig Quantizer"
    ),
    "tritongemm.models.experts": Moved("tritongemm.models.pretrained.experts", "SeparateExperts"),
}


def _look_up(moved: Moved, name: str) -> Any:
    if name not in moved.names.split():
        raise AttributeError(name)
    return getattr(importlib.import_module(moved.module), name)


def install() -> None:
    for path, moved in OLD_PATHS.items():
        module = sys.modules.setdefault(path, ModuleType(path))  # Some are now packages.
        vars(module)["__getattr__"] = partial(_look_up, moved)
