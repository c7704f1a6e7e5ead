"""Linear layers: `torch.nn.Linear`, and any module that computes the same from its `weight`."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tritongemm.compat import modules
from tritongemm.models.accelerate import forwards, graphs, products, samples
from tritongemm.models.accelerate.assumptions import Assumption
from tritongemm.models.accelerate.forwards import Replacement, UnprovenError
from tritongemm.nn import Linear
from tritongemm.ops.linear import linear

# The shape of a sample's input. Its layer has the real number of outputs, which a forward may name.
SAMPLE_SHAPE = 2, 4, 5


class Diversion(NamedTuple):
    """A function that one layer calls in place of `linear`, as a head does for a fused loss."""

    layer: nn.Module
    function: Callable[[Tensor, Tensor, Tensor | None], Tensor]


diversion: ContextVar[Diversion | None] = ContextVar("diversion", default=None)


class Layer(NamedTuple):
    """How a module computes `input @ weight.T + bias`."""

    outputs: int
    inputs: int
    is_transposed: bool = False  # It stores `weight.T`, as GPT-2's layers do.
    reads_bias: bool = True  # It reads a `bias`, which may be None.
    adds_bias: bool = False  # It adds that with a `+`, which broadcasts and promotes dtypes.
    assumptions: tuple[Assumption, ...] = ()
    precision: str | None = None

    def described(self, what: str) -> str:
        """Add its precision to the report's words for a replacement."""
        return f"{what}, in {self.precision}" if self.precision else what

    def has_bias(self, module: nn.Module) -> bool:
        """Whether the module has a bias. A parametrised one is not computed to find out."""
        return self.reads_bias and modules.parameters(module).get("bias", True) is not None

    def usual_bias(self) -> Assumption:
        """Assume that a kernel which adds the bias gives the module's own shape and dtype."""
        adds_bias, axis = self.adds_bias, -1 if self.is_transposed else 0

        def holds(module: nn.Module) -> bool:
            bias = modules.stored(module, "bias")
            if bias is None or (weight := modules.stored(module, "weight")) is None:
                return True
            if bias.dim() != 1 or bias.shape[0] != weight.shape[axis]:
                return False
            # Autocast casts a product's own bias, but not one that is added afterwards.
            if adds_bias:
                return bias.dtype == weight.dtype and not _is_autocast(bias)
            return bias.dtype == weight.dtype or _is_autocast(bias)

        return Assumption(holds, "has a bias of an unusual shape or dtype")

    def tensors(self, module: nn.Module) -> tuple[Tensor, Tensor | None]:
        """Return the weight and the bias, as `linear` takes them."""
        if self.reads_bias:
            weight, bias = modules.weight_and_bias(module)
        else:
            weight, bias = modules.tensor(module, "weight"), None
        return weight.t() if self.is_transposed else weight, bias


def _is_autocast(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def is_ours(module: nn.Module) -> bool:
    return inspect.unwrap(type(module).forward) is Linear.forward


def described_by(module: Any) -> Layer:
    """Describe a `torch.nn.Linear`, or one of ours."""
    return Layer(module.out_features, module.in_features)


def recognise(module: nn.Module) -> Layer | None:
    """Describe a linear layer. Return None if the module has no matrix called `weight`."""
    if isinstance(module, nn.Linear) and modules.is_torchs_linear(type(module).forward):
        return described_by(module)
    weight = modules.parameters(module).get("weight")
    if weight is None or weight.dim() != 2:
        return None

    try:
        trace = graphs.trace(module)
    except UnprovenError as error:
        raise UnprovenError(f"it may not be just a linear layer: {error}") from None
    if product := products.match(trace.graph):
        outputs, inputs = weight.shape[::-1] if product.is_transposed else weight.shape
        assumed = tuple(trace.assumptions.values())
        layer = Layer(outputs, inputs, **product._asdict(), assumptions=assumed)
        if _agrees(module, layer):
            return layer
    raise UnprovenError("it is not just a linear layer")


def _agrees(module: nn.Module, layer: Layer) -> bool:
    """Whether our forward gives what the module's own does, on a sample."""

    def run(forward: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
        stored = {"weight": weight.T if layer.is_transposed else weight}
        stored |= {"bias": bias} if layer.reads_bias else {}
        return forward(modules.with_parameters(module, stored), x)

    tensors = [samples.weight(*SAMPLE_SHAPE), samples.weight(layer.outputs, SAMPLE_SHAPE[-1])]
    tensors += [samples.weight(layer.outputs)] if layer.reads_bias else []
    return samples.agree(partial(run, type(module).forward), partial(run, _forward(layer)), tensors)


def replacements(module: nn.Module, layer: Layer) -> list[Replacement]:
    """Return a forward whose kernel adds a usual bias, and if need be one that adds any other."""
    takes = forwards.exactly_tensors(forwards.parameter_names(module, required=True))
    whole = _replacement(layer, _forward(layer), takes)
    if not layer.reads_bias:
        return [whole]
    found = [whole._replace(assumptions=[*layer.assumptions, layer.usual_bias()])]
    if layer.adds_bias:
        found.append(whole._replace(run=_then_bias(_forward(layer._replace(reads_bias=False)))))
    return found


def _then_bias(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(module: nn.Module, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return product(module, *args, **kwargs) + modules.tensor(module, "bias")

    return forward


def _forward(layer: Layer) -> Callable[..., Tensor]:
    def forward(module: nn.Module, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (input,) = args or kwargs.values()
        weight, bias = layer.tensors(module)
        if not is_dynamo_compiling() and (other := diversion.get()) and other.layer is module:
            return other.function(input, weight, bias)
        return linear(input, weight, bias, precision=layer.precision)

    return forward


def of_our_own(layer: Layer) -> Replacement:
    """Return a forward that runs a `tritongemm.nn.Linear` in the layer's precision."""

    def forward(module: Linear, /, input: Tensor) -> Tensor:
        options = {"activation": module.activation, "precision": layer.precision}
        return linear(input, module.weight, module.bias, **options)  # type: ignore[arg-type]

    return _replacement(layer, forward, forwards.exactly_tensors(["input"]))


def _replacement(layer: Layer, run: Callable[..., Tensor], takes: forwards.Takes) -> Replacement:
    what = layer.described("linear layer")
    return Replacement(what, run, takes, layer.assumptions, precision=layer.precision)
