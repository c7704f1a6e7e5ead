"""The parts of torch's dispatcher, autograd and autocast that have no public or no cheap form."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import _C, Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from tritongemm.compat import dynamo

is_batched_gradient = _C._functorch.is_legacy_batchedtensor  # `is_grads_batched` makes these.
is_deterministic = _C._get_deterministic_algorithms
is_any_autocast_enabled = _C._is_any_autocast_enabled
assert_on_device = torch._assert_async
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_AUTOGRAD: Any = _C._parse_dispatch_key("AutogradFunctionality")


class OperatorFunction(torch.autograd.function._SingleLevelFunction):
    """A node of autograd that can be applied inside the dispatcher, unlike a usual `Function`.

    It acts at one level of torch.func's transforms, as a built-in operator's derivative does.
    """

    apply: Any

    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> tuple[int]:
        return (ctx._autograd_function_id,)


def is_eager() -> bool:
    """Whether no tracer, transform or mode would see an operator."""
    return not (
        torch.compiler.is_compiling()
        or _C._len_torch_dispatch_stack()
        or (_C._is_torch_function_mode_enabled() and not _only_a_default_device())
        or _C._is_tracing()
        or is_transforming()
    )


@dynamo.run_while_tracing
def is_transforming() -> bool:
    """Whether torch.func or forward mode is at work."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_plain(tensors: Iterable[Any]) -> bool:
    """Whether the dispatcher would do nothing with these arguments but call our kernel."""
    if not is_eager() or is_any_autocast_enabled():
        return False
    grad = torch.is_grad_enabled()
    for x in tensors:
        if x is not None and (not is_ordinary(x) or (grad and x.requires_grad)):
            return False
    return True


def needs_only_autograd(tensors: Iterable[Any]) -> bool:
    """Whether the dispatcher would only record a gradient, and then call our kernel."""
    if not is_eager() or is_any_autocast_enabled():
        return False
    return all(x is None or (is_ordinary(x) and _C._has_storage(x)) for x in tensors)


def for_each_gradient(op: Any, *args: Any) -> Any:
    """Call an operator on each gradient of an `is_grads_batched` batch, and stack the results."""
    key: Any = _C._parse_dispatch_key("Batched")
    return op.redispatch(_C.DispatchKeySet(key), *args)


def is_ordinary(x: Any) -> bool:
    """Whether it is a tensor whose elements are what its memory holds."""
    return type(x) in PLAIN_TYPES and not (x.is_neg() or x._is_zerotensor() or x.is_meta)


def version(x: Tensor) -> int:
    """Return autograd's count of the changes that were made to a tensor in place."""
    return x._version


def has_zero_tensor(args: Iterable[Any]) -> bool:
    """Whether any is a tensor of zeros with no memory, as forward mode has for no tangent."""
    return any(isinstance(x, Tensor) and x._is_zerotensor() for x in args)


def _only_a_default_device() -> bool:
    """Whether the only function modes are those of `torch.set_default_device`."""
    modes = torch.overrides._get_current_function_mode_stack()
    return all(isinstance(mode, DeviceContext) for mode in modes)


def is_tracked(*tensors: Tensor | None) -> bool:
    """Whether reverse or forward mode wants derivatives with respect to any of them."""
    return any(_is_tracked(x) for x in tensors if x is not None)


def _is_tracked(x: Tensor) -> bool:
    return (x.requires_grad and torch.is_grad_enabled()) or _has_tangent(x)


def is_transformed(*tensors: Tensor | None) -> bool:
    """Whether torch.func or forward mode is at work on them, and not only plain autograd."""
    tangents = (_has_tangent(x) for x in tensors if x is not None)
    return _C._are_functorch_transforms_active() or any(tangents)


def _has_tangent(x: Tensor) -> bool:
    # A graph that is being compiled enters forward mode without telling `forward_ad`.
    possible = forward_ad._current_level >= 0 or torch._guards.TracingContext.try_get() is not None
    # A composite operator may be decomposed below autograd, where even asking is an error.
    if not possible or _C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD):
        return False
    return forward_ad.unpack_dual(x, level=0).tangent is not None


def autograd_kernel(op: Any, derivative: Callable[..., Any]) -> Callable[..., Any]:
    """Return a kernel for `op`'s Autograd key, which calls `derivative`.

    That is given a function that runs the operator below autograd, and then the operator's
    arguments.
    """

    @dynamo.never_a_frame
    def kernel(keys: Any, *args: Any) -> Any:
        grad, forward_grad = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()

        def below(*args: Any) -> Any:
            # `apply` turns both modes off, but the outer levels of torch.func still need them.
            with (
                torch.set_grad_enabled(grad),
                forward_ad._set_fwd_grad_enabled(forward_grad),
                _C._AutoDispatchBelowAutograd(),
            ):
                return op.redispatch(keys & _C._after_autograd_keyset, *args)

        with enable_single_level_autograd_function():
            return derivative(below, *args)

    return kernel


@contextmanager
def primals(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Give a `jvp` rule its saved tensors, with the outer levels of forward mode still on.

    torch turns those levels off there, so that a jvp of a jvp would be zero.
    """
    with forward_ad._set_fwd_grad_enabled(True):
        yield [forward_ad.unpack_dual(x, level=0).primal for x in tensors]


@dynamo.run_while_tracing
def overrides_torch_functions(subclass: type[Tensor]) -> bool:
    """Such a subclass may give `F.linear` a meaning that its stored elements do not have."""
    handler = getattr(subclass.__torch_function__, "__func__", None)
    return handler not in (None, Tensor.__torch_function__.__func__)  # type: ignore[attr-defined]


class _Probe(Tensor):
    """The other operand of a product that is never computed, but shows what autocast made."""

    __torch_function__: Any = _C._disabled_torch_function_impl
    seen: Tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is not torch.ops.aten.mm.default:
            return args[0]
        args[1].seen = args[0]
        return torch.empty(0, device="cpu")


def cached_cast(weight: Tensor) -> Tensor:
    """Return the copy that autocast makes of a weight, once in each of its blocks.

    Only torch's own operators can reach that copy, so this shows one of them a probe.
    """
    if not _C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return weight.to(torch.get_autocast_dtype(weight.device.type))
    probe = Tensor._make_wrapper_subclass(_Probe, (0, 0), dtype=torch.int8)
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: probe):
        torch.mm(weight, probe)
    return vars(probe).pop("seen")


@functools.cache
def _below_backend_select(keys: int) -> tuple[Any, str]:
    after = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
    below = _C.DispatchKeySet.from_raw_repr(keys) & after
    return below, below.highestPriorityTypeId().name


def below_backend_select(keys: Any) -> tuple[Any, str]:
    """Return the keys that follow BackendSelect, and the name of the backend among them."""
    return _below_backend_select(keys.raw_repr())


def alias(x: Tensor) -> Tensor:
    """Return another tensor for x's data, which can be given a history of its own.

    Autograd does not know it for a view. Unlike `detach`, it keeps x's derivatives at the outer
    levels of torch.func.
    """
    return torch.ops.aten._unsafe_view(x, x.shape)
