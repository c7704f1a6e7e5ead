"""Which of a model's linear layers take `precision="fp8"`. Nothing here changes the model."""

from collections.abc import Collection

from torch import nn

from tritongemm.dispatch import checks
from tritongemm.dispatch.description import FP8_PRECISION
from tritongemm.models.accelerate import forwards
from tritongemm.models.accelerate.forwards import UnprovenError
from tritongemm.models.accelerate.layers import Layer
from tritongemm.runtime import devices

# For each token, the products save time in proportion to inputs × outputs, and the casts take time
# in proportion to inputs + outputs. Under this quotient of the two, the casts take about all of it.
MIN_WORK_FOR_A_CAST = 768


def check(precision: str | None, weights: str | None) -> None:
    if precision not in (None, FP8_PRECISION):
        raise ValueError(f'accelerate: precision must be "fp8" or None, not {precision!r}')
    if precision and weights:
        raise ValueError(
            'accelerate: precision="fp8" needs dense weights; '
            'for quantised ones, use weights="fp8" with activations="fp8"'
        )


def is_in_fp8(module: nn.Module) -> bool:
    """Say whether an earlier `accelerate()` has made it so."""
    forward = forwards.installed(module)
    return forward is not None and forward.precision == FP8_PRECISION


def routers(model: nn.Module) -> set[nn.Module]:
    """Return the modules beside a layer's experts. A rounding there sends a token elsewhere."""
    mixtures = [x for x in model.modules() if "experts" in dict(x.named_children())]
    return {child for x in mixtures for child in x.children()}


def require_gain(module: nn.Module, layer: Layer, skipped: Collection[nn.Parameter]) -> None:
    """Raise UnprovenError unless fp8 suits the layer's weight."""
    for x in module.parameters():  # A parametrised weight is made of several, in a child.
        if reason := devices.why_no_fp8(x.device):
            raise RuntimeError(f'accelerate: precision="fp8" cannot run: {reason}')
        if x in skipped:
            raise UnprovenError("skip names it")
        if checks.is_quantized(x):
            raise UnprovenError("its weight is quantised")
        if x.dtype not in checks.SCALED_DTYPES:
            raise UnprovenError(f"it is in {x.dtype}")
    if layer.inputs * layer.outputs < MIN_WORK_FOR_A_CAST * (layer.inputs + layer.outputs):
        raise UnprovenError(f"{layer.outputs}×{layer.inputs} is too small to gain")
