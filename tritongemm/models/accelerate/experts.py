"""The experts of a mixture, as one fused layer.

Their forward cannot be traced, so the match rests on whose code it is. A class that follows
transformers' interface for experts declares its layout, and transformers runs it by one of a few
functions that take the steps of `moe`. Any other function is left alone, since no sample could
show what it does: a limit on an expert's tokens would pass any small one. The gate between the
products is the module's own, so its clamps and constants hold.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritongemm.compat import experts as interface
from tritongemm.compat import modules
from tritongemm.dispatch import sharding
from tritongemm.dispatch.results import MAX_GROUPS
from tritongemm.models import mixtures
from tritongemm.models.accelerate import assumptions, forwards, samples
from tritongemm.models.accelerate.assumptions import Assumption
from tritongemm.models.accelerate.forwards import Replacement, UnprovenError

# torch's grouped product, which the original may call, needs float32 and rows of whole vectors.
SAMPLE_WIDTH, SAMPLE_INNER = 24, 32
SAMPLE_TOKENS, SAMPLE_CHOICES = 19, 2


class Experts(NamedTuple):
    """How a module holds its two stacks of weights. A stack's bias, if any, is `{name}_bias`."""

    up: str
    down: str
    is_gated: bool
    is_transposed: bool  # An expert's matrix is stored as inputs × outputs.
    has_bias: bool


def _run(module: nn.Module, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Run the experts. Each class has its own names for the arguments, so pass them in order."""
    return mixtures.forward(module, *args, *kwargs.values(), is_gate_checked=True)


def recognise(module: nn.Module) -> Experts | None:
    """Describe a module's experts. Return None if it has no two stacks of matrices."""
    own = {name: x for name, x in modules.parameters(module).items() if x is not None}
    stacks = [name for name in own if own[name].dim() == 3 and 1 not in own[name].shape]
    if len(stacks) < 2:
        return None
    if interface.implementations(module) is None:
        raise UnprovenError("it does not follow transformers' interface for experts")
    if own[stacks[0]].shape[0] > MAX_GROUPS:
        raise UnprovenError(f"it has more than {MAX_GROUPS} experts")
    if _has_other_tensors(module):
        raise UnprovenError("it has other tensors besides its experts")

    declared: Any = module
    up, down = mixtures.up_name(module), mixtures.DOWN
    experts = Experts(up, down, declared.has_gate, declared.is_transposed, declared.has_bias)
    if down in stacks and interface.norm(module) is None:
        count, width, inner = own[down].mT.shape if experts.is_transposed else own[down].shape
        is_laid_out = _shapes(experts, count, width, inner) == {x: own[x].shape for x in own}
        if is_laid_out and _known_code(module) and _agrees(module, experts):
            return experts
    raise UnprovenError("its experts are not two products with a gate between them")


def _has_other_tensors(module: nn.Module) -> bool:
    """Whether it holds a tensor that is not one of its own parameters, which its gate may read."""
    held = [*module.buffers(), *(x for child in module.children() for x in child.parameters())]
    held += [x for inner in module.modules() for x in vars(inner).values()]
    return any(isinstance(x, Tensor) for x in held)


def _known_code(module: Any) -> list[Assumption]:
    """Assume that the module runs code whose steps we know. Return [] if it does not do so now."""
    choices = interface.implementations(module)
    assert choices is not None
    # Our own implementation, for quantised checkpoints, is the one that would replace it.
    sources = interface.SHARED, "tritongemm."
    known = [x for x in choices.registered.values() if interface.source(x).startswith(sources)]
    assumed = []
    if choices.chosen(module) is choices.own and (stock_gate := _stock_gate(module, choices.own)):
        known.append(choices.own)
        assumed += stock_gate

    def holds(module: nn.Module) -> bool:
        return choices.chosen(module) in known

    return [Assumption(holds, "has another implementation"), *assumed] if holds(module) else []


def _stock_gate(module: Any, loop: Callable[..., Any]) -> list[Assumption]:
    """Assume that a class's own loop and gate are as transformers wrote them, or else return [].

    Only then do the two agree: the loop may have the gate's steps written out, and it gives the
    activation one expert's rows at a time.
    """
    gate = getattr(getattr(module, interface.GATE), "__func__", None)
    if not all(interface.source(x).startswith(interface.STOCK) for x in (loop, gate)):
        return []
    assumed = [assumptions.method(interface.GATE, gate)]
    if (activation := getattr(module, "act_fn", None)) is None:
        return assumed
    if not getattr(activation, "__module__", "").startswith(("torch.", interface.STOCK)):
        return []
    if not isinstance(activation, nn.Module):
        return [*assumed, assumptions.attribute("act_fn", activation)]
    forward = type(activation).forward
    return assumed + assumptions.under(("act_fn",), [assumptions.only_runs(forward)])


def _shapes(experts: Experts, count: int, width: int, inner: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of each parameter that such experts have at these sizes."""
    sizes = {experts.up: (inner * (1 + experts.is_gated), width), experts.down: (width, inner)}
    shapes: dict[str, tuple[int, ...]] = {}
    for name, size in sizes.items():
        shapes[name] = count, *(size[::-1] if experts.is_transposed else size)
        if experts.has_bias:
            shapes[f"{name}_bias"] = count, size[0]
    return shapes


def _agrees(module: nn.Module, experts: Experts) -> bool:
    """Whether our products give what the module's own forward does, on a sample."""
    count = modules.parameters(module)[experts.up].shape[0]
    shapes = _shapes(experts, count, SAMPLE_WIDTH, SAMPLE_INNER)
    chosen = torch.rand(SAMPLE_TOKENS, count, device="cpu").argsort()[:, :SAMPLE_CHOICES]

    def run(
        forward: Callable[..., Tensor], training: bool, x: Tensor, shares: Tensor, *weights: Tensor
    ) -> Tensor:
        copy = modules.with_parameters(module, dict(zip(shapes, weights, strict=True)))
        return forward(copy.train(training), x, chosen, shares)

    inputs = [samples.rows(SAMPLE_TOKENS, SAMPLE_WIDTH, dtype=torch.float32)]
    inputs += [samples.weight(*x, dtype=torch.float32) for x in (chosen.shape, *shapes.values())]
    original = type(module).forward
    return all(
        samples.agree(partial(run, original, training), partial(run, _run, training), inputs)
        for training in (True, False)
    )


def replacement(module: nn.Module) -> Replacement:
    """Return the forward for a module that `recognise` has accepted."""
    assumed = [assumptions.attribute(*x) for x in sorted(interface.switches(module).items())]
    assumed += [*_known_code(module), Assumption(_is_whole, "has sharded weights")]
    takes = forwards.exactly_tensors(forwards.parameter_names(module)[:3])
    return Replacement("experts", _run, takes, assumed)


def _is_whole(module: nn.Module) -> bool:
    return not sharding.is_distributed(*modules.parameters(module).values())
