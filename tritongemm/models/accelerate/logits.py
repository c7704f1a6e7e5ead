"""Logits that are computed only if something other than a cross-entropy reads them.

To the model and to autograd they are an ordinary tensor. Reshaping, taking rows, widening, scaling
and capping give another such tensor, with a note of what was done. `F.cross_entropy` reads the note
and calls `linear_cross_entropy`. Any other operator computes them all, so no loss can be wrong.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm.compat import deferring, dynamo, subclasses, tracing
from tritongemm.models.accelerate import logit_gradients
from tritongemm.models.accelerate.head_weight import ADVICE, GuardedWeight
from tritongemm.models.cross_entropy import CrossEntropy
from tritongemm.ops.linear import linear
from tritongemm.ops.loss import linear_cross_entropy

aten = torch.ops.aten
RESHAPES = aten.view.default, aten._unsafe_view.default, aten.squeeze.dim, aten.unsqueeze.default
SLICES = aten.slice.Tensor, aten.select.int
COPIES = aten.clone.default, aten.alias.default, aten._to_copy.default
SCALINGS = aten.mul.Tensor, aten.div.Tensor
DEFERRABLE = *RESHAPES, *SLICES, *COPIES, *SCALINGS, aten.tanh.default, aten.detach.default

# These methods and properties reach a tensor's memory without calling an operator.
READ_MEMORY = {"data_ptr", "const_data_ptr", "untyped_storage", "storage", "storage_type"}
READ_MEMORY |= {"is_shared", "share_memory_", "numpy", "tolist", "apply_", "map_", "map2_"}
READ_MEMORY |= {"__repr__", "__format__", "__deepcopy__", "__reduce_ex__"}
READ_MEMORY |= {"__array__", "__dlpack__", "__cuda_array_interface__"}
# These ask for a tensor's gradient, or change where it goes. "=" marks an assignment.
TOUCH_GRADIENT = {"register_hook", "retain_grad", "grad_fn", "detach_"}
TOUCH_GRADIENT |= {"requires_grad_", "requires_grad="}
NO_MEMORY = (
    "accelerate: these logits were left uncomputed for a fused loss, so they have no memory to "
    f"point to. Pass `logits.detach()` after the forward, or {ADVICE}"
)
# The fused loss scales the head's input in place of the logits. In a dtype with float32's range,
# a factor up to this one, or down to its inverse, keeps any realistic input far from both ends.
MAX_SCALE = 2.0**20


class Note(NamedTuple):
    """Says that some logits are `rows(scale * product)`, or `outer * tanh` of that."""

    rows: tuple[Callable[[Tensor], Tensor], ...] = ()  # Each applies to the head's input as well.
    scale: float = 1.0
    outer: float | None = None


class HeadCall:
    """One call of the head, whose result is not computed until it is needed."""

    def __init__(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, *, is_cast: bool, is_trial: bool
    ) -> None:
        """Keep the head's operands. `is_cast` says that the weight is autocast's copy.

        In a trial, the checks of the weight wait for the GPU, so that a forward which changes it
        gets an ordinary error. Other calls leave the checks to the GPU, and lose no time.
        """
        # The input and the bias are small enough to copy, so the user is free to change them.
        self.input, self.bias = input.clone(), None if bias is None else bias.clone()
        self.weight, self.guarded = weight, GuardedWeight(weight, is_private=is_cast)
        self.autograd_state = deferring.autograd_state()
        self.family = logit_gradients.Family()
        self.is_trial = is_trial
        self.is_fused = False  # A loss has been taken that did not read the logits.
        self.is_closed = False  # The forward has ended.
        self.why_computed: str | None = None

    def logits(self) -> Tensor:
        """Return the head's result, as a tensor whose values have not been computed."""

        def compute() -> Tensor:
            return linear(self.input, self.guarded.values, self.bias)

        subclasses.before_use_as_data(Logits, _assigned_as_data)
        meta = self.input.new_empty((*self.input.shape[:-1], len(self.weight)), device="meta")
        return logit_gradients.Head.apply(
            lambda: Logits.of(self, meta, compute, Note()), self.input, self.weight, self.bias
        )

    def close(self) -> None:
        """Note that the forward has ended, and compute the logits unless their loss was fused."""
        if not self.is_fused:
            self.compute("its forward takes no cross-entropy of the logits")
        self.is_closed = True

    def compute(self, why: str) -> None:
        """Compute every tensor that is waiting, since an operator may change one in place."""
        if self.why_computed:
            return
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self.input.device.type, enabled=False),
        ):
            self.guarded.require_unchanged(may_wait=self.is_trial or self.is_closed)
            for x in self.family.members():
                if x.value is None:
                    x.hold(x.make())
                    del x.make
        self.why_computed = why


class Logits(Tensor):
    """The result of a `HeadCall`, or a tensor made from that by operators that can wait."""

    product: HeadCall
    meta: Tensor  # A meta tensor of the same layout.
    make: Callable[[], Tensor]  # It computes the value, and is dropped once it has.
    note: Note | None  # None if the fused loss cannot stand for this tensor, as after `detach`.
    value: Tensor | None = None

    @classmethod
    def of(cls, product: HeadCall, meta: Tensor, make: Callable[[], Tensor], note: Any) -> "Logits":
        device, offset = product.input.device, int(meta.storage_offset())
        x = subclasses.wrapper(cls, meta.shape, meta.stride(), meta.dtype, device, offset)
        deferring.forbid_raw_access(x, NO_MEMORY)
        x.product, x.meta, x.make, x.note = product, meta, make, note
        product.family.add(x)
        return x

    def hold(self, value: Tensor) -> None:
        """Give the tensor its computed value."""
        self.value = value
        deferring.share_memory(self, value)

    def valid_note(self) -> Note | None:
        """Return the note, if what autograd records from here on still leads back to the head."""
        is_rebased = tracing.version(self) != 0  # As `ctx.mark_dirty` does.
        is_same_state = deferring.autograd_state() == self.product.autograd_state
        return self.note if is_same_state and not is_rebased else None

    @classmethod
    @dynamo.never_a_frame
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(function), kwargs or {}
        with subclasses.ignoring_functions():
            if function is F.cross_entropy:
                if (loss := _fused_loss(CrossEntropy(*args, **kwargs))) is not None:
                    return loss
            elif name in TOUCH_GRADIENT or function is torch.autograd.grad:
                if not (name == "register_hook" and _is_of_fsdp(*args[1:], **kwargs)):
                    subclasses.map_only(Logits, _watch_gradient, args)
            elif name in READ_MEMORY and isinstance(args[0], Logits):
                plain = _computed(args[0], name).detach().requires_grad_(args[0].requires_grad)
                args = plain, *args[1:]
            elif name == "data=" and isinstance(args[0], Logits):
                _, value = subclasses.map_only(Logits, _assigned_as_data, args)
                return args[0].hold(value.detach())
            return function(*args, **kwargs)

    @classmethod
    @dynamo.never_a_frame
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if (deferred := _deferred(op, args, kwargs)) is not None:
            return deferred
        values, kwargs = subclasses.map_only(Logits, lambda x: _computed(x, name), (args, kwargs))
        result = op(*values, **kwargs)
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], Logits):
            args[0].hold(result)  # Such as `squeeze_`, which has given the value another layout.
        return result


def _name(function: Any) -> str:
    """Return the name of a method, or of the property that an accessor belongs to."""
    name = getattr(function, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name
    attribute = getattr(function.__self__, "fget", function.__self__)
    return attribute.__name__ + ("=" if name == "__set__" else "")


def _computed(x: Logits, reader: str) -> Any:
    x.product.compute(f"`{reader}` reads the logits")
    return x.value


def _assigned_as_data(x: Logits) -> Any:
    return _computed(x, "data")


def _watch_gradient(x: Logits) -> None:
    """Note that someone wants the logits' gradient, which the fused loss does not give."""
    x.product.family.is_watched = True
    if not x.product.is_closed:
        x.product.compute("its forward touches the logits' gradient")


def _is_of_fsdp(hook: Any) -> bool:
    """Whether it is FSDP's hook, which only learns that backward began, and reads no gradient."""
    module = getattr(getattr(hook, "func", hook), "__module__", None)
    return str(module).startswith("torch.distributed.")


def _deferred(op: Any, args: Any, kwargs: dict[str, Any]) -> Logits | None:
    """Return the operator's result, if that can wait too."""
    if op not in DEFERRABLE:
        return None
    x, *rest = args
    if not isinstance(x, Logits) or x.product.why_computed:
        return None
    if any(isinstance(y, Tensor | complex) for y in rest):
        return None
    if kwargs.get("device", x.device) != x.device:
        return None
    if x.product.is_closed and not _is_plumbing(op):
        return None  # The user is asking for values, and may be about to update the weight.

    meta = op(x.meta, *rest, **{name: y for name, y in kwargs.items() if name != "device"})
    if meta.shape[-1:] != x.shape[-1:] or meta.dtype not in (x.dtype, torch.float32):
        return None
    note = x.valid_note()
    note = note and _noted(note, op, rest, before=x.meta, after=meta)
    return Logits.of(x.product, meta, lambda: op(x.value, *rest, **kwargs), note)


def _is_plumbing(op: Any) -> bool:
    """Whether an operator that follows the forward may be a library's, which needs no values.

    Mixed-precision wrappers widen a model's outputs, DDP passes them through a Function, and
    backward detaches the result that `tanh` saved.
    """
    return (
        op is aten._to_copy.default
        or tracing.is_in_autograd_function()
        or (op is aten.detach.default and deferring.is_in_backward())
    )


def _noted(note: Note, op: Any, rest: list[Any], before: Tensor, after: Tensor) -> Note | None:
    """Return the note with one more operator in it, or None if a note cannot express that."""
    if op in RESHAPES:
        return note._replace(rows=(*note.rows, lambda x: x.reshape(*after.shape[:-1], x.shape[-1])))
    if op in SLICES and after.shape != before.shape:
        is_of_rows = rest[0] % before.dim() < before.dim() - 1
        return note._replace(rows=(*note.rows, lambda x: op(x, *rest))) if is_of_rows else None
    if op in SLICES or op in COPIES:
        return note if after.itemsize >= before.itemsize else None
    if op in SCALINGS and 1 / MAX_SCALE <= rest[0] <= MAX_SCALE:
        factor = rest[0] if op is aten.mul.Tensor else 1 / rest[0]
        if note.outer is None:
            return note._replace(scale=note.scale * factor)
        return note._replace(outer=note.outer * factor)
    if op is aten.tanh.default and note.outer is None:
        return note._replace(outer=1.0)
    return None


def _fused_loss(call: CrossEntropy) -> Tensor | None:
    """Return the loss without computing the logits, or None if it needs them."""
    input, target, options = call.input, call.target, call.options
    if not isinstance(input, Logits) or input.product.why_computed or input.product.is_closed:
        return None
    product, note = input.product, input.valid_note()
    if note is None or call.why_unfusable():
        return None
    # outer * tanh(scale * z) is a cap of `outer` on scale * outer * z.
    scale, softcap = note.scale * (note.outer or 1), note.outer
    if why := _why_not_fused(product, scale):
        product.compute(why)
        return None

    product.guarded.require_unchanged(may_wait=product.is_trial)
    rows, bias, device, dtype = product.input, product.bias, input.device.type, input.dtype
    for step in note.rows:
        rows = step(rows)
    if not math.isclose(scale, 1):
        rows, bias = rows * scale, None if bias is None else bias * scale
    if torch.is_autocast_enabled(device):
        dtype = torch.promote_types(dtype, torch.float32)

    def unfused(anchor: Tensor, rows: Tensor, weight: Tensor, bias: Any, target: Tensor) -> Tensor:
        logits = linear(rows, weight, bias).to(dtype)
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        return F.cross_entropy(logits + anchor, target, **options)

    with torch.autocast(device, enabled=False):
        loss = linear_cross_entropy(
            rows, product.weight, target, linear_bias=bias, softcap=softcap, **options
        )
    product.is_fused = True
    operands = rows, product.weight, bias, target
    return logit_gradients.join(loss.to(dtype), input, product.family, unfused, operands)


def _why_not_fused(product: HeadCall, scale: float) -> str | None:
    """Say why a loss that the note describes must be left to torch after all, if it must."""
    if not product.weight.is_set_to(product.guarded.values):
        return "its forward gives the head another weight"
    limit = 1 if product.input.dtype == torch.float16 else MAX_SCALE
    if not (math.isclose(scale, 1) or 1 / limit <= scale <= limit):
        return f"scaling the head's input by {scale:g} could leave {product.input.dtype}'s range"
    return None
