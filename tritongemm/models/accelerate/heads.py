"""The output head of a language model, and the module that takes a loss of it."""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tritongemm.compat import deferring, dispatcher, dynamo
from tritongemm.dispatch import checks, operators
from tritongemm.models.accelerate import assumptions, forwards
from tritongemm.models.accelerate.assumptions import Assumption, Path
from tritongemm.models.accelerate.forwards import Replacement, UnprovenError
from tritongemm.models.accelerate.layers import Diversion, Layer, diversion
from tritongemm.models.accelerate.logits import HeadCall
from tritongemm.ops.linear import linear

LABELS = ("labels", "targets", "target")  # What a forward that takes a loss calls them.
WITH_LOSS = " with its loss"  # It follows the head's name in the report.
COMPILED = 'under torch.compile, only backend="tritongemm" fuses it, and stats() says where'

_declined: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # Modules that were given loss=False.
# The owners that each of Dynamo's traces has gone through, for the compile backend.
_traced: weakref.WeakKeyDictionary[Any, list["History"]] = weakref.WeakKeyDictionary()


def find(model: nn.Module, layers: Mapping[nn.Module, Layer]) -> set[nn.Module]:
    """Return the heads that the model names, or else a last layer with an output for each token."""
    named: list[Any] = [x for x in model.modules() if hasattr(type(x), "get_output_embeddings")]
    if named:
        return {head for x in named if isinstance(head := x.get_output_embeddings(), nn.Module)}
    sizes = {x.num_embeddings for x in model.modules() if isinstance(x, nn.Embedding)}
    return {last for last in list(layers)[-1:] if layers[last].outputs in sizes}


def of_other_tasks(model: nn.Module) -> Iterator[nn.Module]:
    """Yield what a transformers model adds to its base model, and a timm model's classifiers."""
    for module in model.modules():
        if get_classifier := getattr(type(module), "get_classifier", None):
            found = get_classifier(module)
            several = found if isinstance(found, tuple | list) else [found]  # As when distilled.
            yield from (x for x in several if isinstance(x, nn.Module))
        children = dict(module.named_children())
        if children.pop(getattr(type(module), "base_model_prefix", ""), None) is not None:
            yield from children.values()


def owner(model: nn.Module, path: Path) -> tuple[nn.Module, Path]:
    """Return the nearest module around the head that takes labels, and its path to the head."""
    for length in reversed(range(len(path))):
        module = model.get_submodule(".".join(path[:length]))
        if inspect.signature(type(module).forward).parameters.keys() & LABELS:
            forwards.require_usual_call(module)
            return module, path[length:]
    raise UnprovenError(f"no forward around it takes `{'` or `'.join(LABELS)}`")


def replacement(module: nn.Module, path: Path) -> Replacement:
    """Return the replacement for the head's owner, which defers the logits of calls with labels."""
    name, positional = ".".join(path), forwards.parameter_names(module)
    history = History(module)
    tried_modes: set[bool] = set()  # The values of `training` in which a loss has been fused.

    @dynamo.run_while_tracing  # A compiled graph must not depend on the history, or change it.
    def record_compiling() -> bool:
        # It is asked here, since in code that it traces, torch 2.11 always answers True.
        if not torch.compiler.is_exporting():
            history.was_compiled = True
            history.record(COMPILED)
            _traced.setdefault(dynamo.present_trace(), []).append(history)
        return False

    def takes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if torch.compiler.is_compiling():
            return record_compiling()
        given = dict(zip(positional, args, strict=False)) | kwargs
        history.was_called = True
        return any(given.get(labels) is not None for labels in LABELS)

    def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        head, is_trial = module.get_submodule(name), module.training not in tried_modes
        result, why_unfused = _run_deferring(module, head, args, kwargs, is_trial=is_trial)
        if not why_unfused:
            tried_modes.add(module.training)
        if history.is_about(module):
            history.record(why_unfused)
        return result

    assumed = [Assumption(lambda x: x not in _declined, "was since accelerated with loss=False")]
    # A hook on the way back from the head might free its weight, as FSDP's does.
    assumed += [assumptions.no_hooks()._replace(path=path[:end]) for end in range(1, len(path))]
    assumed.append(Assumption(_is_only_ours, "has hooks, an adapter or another forward", path))
    return Replacement(name + WITH_LOSS, run, takes, assumed, history.why_unused)


def _is_only_ours(head: nn.Module) -> bool:
    """Whether calling the head runs a forward of ours, from any call, and nothing else.

    So a new head's loss is fused without a new forward for the owner, which cannot be given one
    after another library has wrapped it.
    """
    ours = forwards.installed(head)
    return bool(ours) and assumptions.only_runs(type(head).forward, ours).holds(head)


def set_fusing(model: nn.Module, is_on: bool) -> None:
    """Switch the fused losses of earlier calls, also where another library has wrapped them."""
    if is_on:
        _declined.difference_update(model.modules())
    else:
        _declined.update(model.modules())


class OnlySometimes(str):
    """A reason why a replacement did not run in some calls, although it did in the last one."""


class History:
    """What became of the loss in an owner's calls, for the report."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)  # A deep copy shares this, and must not keep it alive.
        self._outermost_forward: int | None = None  # Its id, at the last call that was recorded.
        self._why_unfused: str | None = None
        self.was_called = self.was_compiled = False

    def is_about(self, module: nn.Module) -> bool:
        """Whether a module's calls count. A `DataParallel` replica's do, but no deep copy's."""
        return module is self._module() or deferring.is_replica(module)

    def is_declined(self) -> bool:
        module = self._module()
        return module is not None and module in _declined

    def record(self, why_unfused: str | None) -> None:
        self._why_unfused, self._outermost_forward = why_unfused, self._forward_now()

    def record_fused_by_backend(self) -> None:
        self.was_compiled = False
        self.record(None)

    def why_unused(self) -> str | None:
        """Say why the loss is not being fused, or return None if it is or may yet be."""
        module = self._module()
        if self._outermost_forward != self._forward_now():
            if module is not None and not forwards.installed(module):
                return "another library has replaced its forward, and has passed us no labels"
            if self._outermost_forward is None:
                return "no call so far has had labels" if self.was_called else None
        if self.was_compiled and not self._why_unfused:
            return OnlySometimes(COMPILED)
        return self._why_unfused

    def _forward_now(self) -> int:
        return id(getattr(self._module(), "__dict__", {}).get("forward"))


def _run_deferring(
    module: nn.Module, head: nn.Module, args: Any, kwargs: Any, *, is_trial: bool
) -> tuple[Any, str | None]:
    """Run the module's own forward. Return its result, and why the loss was not fused if not."""
    products: list[HeadCall] = []
    reasons: list[str | None] = []
    hooks = deferring.saved_tensor_hooks()

    def defer(*tensors: Any) -> Tensor:
        input, weight, bias = map(operators.autocast, tensors)
        if deferring.saved_tensor_hooks() != hooks:
            # Backward will call the head again, outside this forward, and expect the same steps.
            reasons.append("the head runs in a checkpoint, or under other saved-tensor hooks")
        elif not _can_wait(input, weight, bias):
            reasons.append("the head's input or weight is not a plain tensor")
        else:
            is_cast = weight is not tensors[1]
            products.append(HeadCall(input, weight, bias, is_cast=is_cast, is_trial=is_trial))
            return products[-1].logits()
        return linear(*tensors)

    if torch.is_inference_mode_enabled():  # It counts no changes to a tensor.
        return type(module).forward(module, *args, **kwargs), "the call was in inference mode"
    if not dispatcher.is_eager():
        return type(module).forward(module, *args, **kwargs), "the call was traced or transformed"
    token = diversion.set(Diversion(head, defer))
    try:
        # A checkpoint may repeat this call inside `Logits.__torch_function__`, and must fuse again.
        with deferring.heeding_functions():
            result = type(module).forward(module, *args, **kwargs)
    finally:
        diversion.reset(token)
    for product in products:
        product.close()
        reasons.append(product.why_computed)
    if not reasons:
        return result, "its forward does not call the head, or calls it from compiled code"
    return result, next(filter(None, reasons), None)


def in_present_trace() -> list[History]:
    """Return the histories of the owners that Dynamo is compiling, if their losses may be fused."""
    return [x for x in _traced.get(dynamo.present_trace(), []) if not x.is_declined()]


def deferred(
    owners: list[History], tensors: tuple[Any, Any, Any], then: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return `then` of a head's logits, left uncomputed. Their loss has already been taken."""
    input, weight, bias = tensors
    if any(x.is_declined() for x in owners) or not _can_wait(input, weight, bias):
        return then(linear(input, weight, bias))
    product = HeadCall(input, weight, bias, is_cast=False, is_trial=False)
    product.is_fused = True
    with deferring.heeding_functions():
        logits = then(product.logits())
    product.close()
    return logits


def _can_wait(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the product can be deferred. Whatever is unusual or wrong is left to `linear`."""
    tensors = [x for x in (input, weight, bias) if x is not None]
    return (
        dispatcher.is_eager()
        and all(type(x) in dispatcher.PLAIN_TYPES and not x.is_inference() for x in tensors)
        and all(x.layout == torch.strided and not x.is_nested for x in tensors)
        and all((x.dtype, x.device) == (input.dtype, input.device) for x in tensors)
        and input.device.type in ("cuda", "cpu")
        and input.dtype in checks.FLOATS
        and input.dim() >= 2
        and input.numel() > 0
        and weight.numel() > 0
        and (bias is None or bias.shape == weight.shape[:1])
        and input.shape[-1:] == weight.shape[1:]
    )
