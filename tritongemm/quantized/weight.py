"""`QuantizedWeight`: a tensor that stands for a dense weight, and `quantize`, which makes one.

Autograd, autocast and compilers see an ordinary constant. Only below them, in `__torch_dispatch__`,
does a product find the codes. So a product's derivative works on it unchanged.
"""

import functools
import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from tritongemm import old_paths
from tritongemm.compat import compile_caches, dynamo, subclasses
from tritongemm.dispatch import checks, sharding
from tritongemm.spec.sizes import ceil_div
from tritongemm.weights import checkpoints, packing, rounding, saving
from tritongemm.weights.packing import Packed, Scheme
from tritongemm.weights.plain import PlainWeight

# What a weight does in torch's functions and operators. `wiring.py` fills these in.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
OPERATORS: dict[Any, Callable[..., Any]] = {}

# Steps that change torch's behaviour, which importing the package must not do.
ON_FIRST_WEIGHT: list[Callable[[], None]] = []

_NOT_AS_DATA = (
    "a dense tensor's data cannot be a QuantizedWeight; replace the parameter itself, with "
    "torch.nn.Parameter(weight, requires_grad=False)"
)


def quantize(
    weight: Tensor, format: str, *, group_size: int | None = None, activations: str | None = None
) -> "QuantizedWeight":
    """Round an (N, K) weight, or (E, N, K) experts, to the nearest values of a format.

    `format` is "int4", "int8", "fp8", "mxfp4", "nvfp4" or "nf4". `group_size` values along K share
    a scale; -1 is a whole row, and None the format's usual size. With `activations="fp8"`, an fp8
    weight's products quantise their input too.
    """
    checks.tensor("quantize", weight)
    if not isinstance(format, str):
        raise TypeError(f"quantize: format must be a name, not {format!r}")
    if not isinstance(group_size, numbers.Integral | None):
        raise TypeError(f"quantize: group_size must be an integer, not {group_size!r}")
    if isinstance(weight, QuantizedWeight):
        raise ValueError("quantize: the weight is quantised already; dequantize() it first")
    try:
        size = None if group_size is None else int(group_size)
        with subclasses.without_autocast():
            plain = rounding.to_nearest(weight.detach(), format.lower(), size)
        return QuantizedWeight.from_plain(plain, weight.dtype, activations)
    except ValueError as error:
        raise ValueError(f"quantize: {error}") from None


class Kind(NamedTuple):
    """All that describes a `QuantizedWeight`, apart from its tensors."""

    scheme: Scheme
    dtype: torch.dtype
    activations: str | None = None
    transposed: bool = False  # It is the K×N view.
    whole_length: int | None = None  # In a shard of FSDP2's, the whole weight's length.


class QuantizedWeight(Tensor):
    """A read-only tensor with a dense weight's shape and dtype, held as codes and scales."""

    _words: Tensor
    _scales: Tensor
    _order: Tensor | None  # For act-order, the column that each code belongs to.
    _kind: Kind

    def __new__(
        cls, packed: Any, order: Any = None, kind: Any = None, requires_grad: bool = False
    ) -> Any:
        """Wrap a `Packed`, with the order of its columns and its `Kind`.

        It may also be given a whole weight alone, since accelerate's offloading calls a parameter's
        class as it would call `Parameter`.
        """
        if kind is None:
            return torch.nn.Parameter(packed, requires_grad=False)
        _meet_torch()
        *experts, _, n = packed.scales.shape
        k = kind.scheme.columns
        shape, strides = ((k, n), (1, k)) if kind.transposed else ((n, k), (k, 1))
        outer, device = [n * k] * len(experts), packed.words.device
        self = subclasses.wrapper(cls, (*experts, *shape), (*outer, *strides), kind.dtype, device)
        self._words, self._scales = packed
        self._order, self._kind = order, kind
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        """Accept the arguments of `__new__`, which has already set everything."""

    @classmethod
    def from_plain(
        cls, plain: PlainWeight, dtype: torch.dtype, activations: str | None = None
    ) -> "QuantizedWeight":
        """Pack a plain weight for the kernels. Raises ValueError if it is not valid."""
        plain.check()
        with subclasses.without_autocast():
            packed, scheme = packing.pack(plain, band=1 if activations else packing.BAND)
        if activations not in (None, "fp8"):
            raise ValueError(f'activations must be "fp8" or None, not {activations!r}')
        if activations and (scheme.format != "fp8" or scheme.group_size != scheme.columns):
            raise ValueError('activations="fp8" needs the format "fp8", with a scale for each row')
        order = None if plain.order is None else plain.order.to(torch.int32)
        return cls(packed, order, Kind(scheme, dtype, activations))

    @classmethod
    def from_checkpoint(
        cls, tensors: Mapping[str, Tensor], config: Mapping[str, Any]
    ) -> "QuantizedWeight":
        """Read one layer of a quantised checkpoint, with the values that it has there.

        `tensors` go by their last names, such as "qweight", or by their whole ones. `config` is
        config.json's `quantization_config`. The dtype is float16 if the scales are, or bfloat16.
        """
        with subclasses.without_autocast():
            plain = checkpoints.read(tensors, config)
        is_float16 = plain.scales.dtype == torch.float16
        return cls.from_plain(plain, torch.float16 if is_float16 else torch.bfloat16)

    @property
    def format(self) -> str:
        """The name of its format, as `quantize` takes it."""
        return self._kind.scheme.format

    @property
    def group_size(self) -> int:
        """How many values along K share a scale. For a whole row, that is K."""
        return self._kind.scheme.group_size

    @property
    def activations(self) -> str | None:
        """The format that its products quantise their input to, if any."""
        return self._kind.activations

    @property
    def is_transposed(self) -> bool:
        """Whether it is the (K, N) view, whose groups run down its columns."""
        return self._kind.transposed

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes that its codes and scales take in memory."""
        return sum(x.nbytes for x in tensors_of(self).values())

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the dense values that a product in `dtype` multiplies, by default its own."""
        if dtype not in (None, *checks.FLOATS):
            raise TypeError(f"dequantize: dtype must be one of {checks.FLOATS}, not {dtype!r}")
        return torch.ops.aten.dequantize.self(self.to(dtype or self.dtype).detach())

    def storage(self) -> NoReturn:
        """Raise an error that says how to save, since safetensors calls this before it writes."""
        raise RuntimeError(
            "a QuantizedWeight has no storage of dense values, so safetensors cannot write it; use "
            "torch.save(model.state_dict(), file), or for a transformers model, call "
            "tritongemm.accelerate() on the whole of it before save_pretrained"
        )

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[Packed, tuple[int, Tensor | None]]:
        """Give FSDP2 this shard's tensors to gather, and what the next method needs besides.

        With torch's longer signature, each tensor of an uneven shard must have the dense shape.
        """
        whole = self._kind.whole_length or len(self) * mesh.size()
        lines = packing.to_lines(packed_of(self), self._kind.scheme, ceil_div(whole, mesh.size()))
        return lines, (whole, self._order)

    def fsdp_post_all_gather(
        self, gathered: Packed, notes: tuple[int, Any], dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        """Return the whole weight and any memory that FSDP2 is to free, or else refill `out`."""
        whole, order = notes
        packed = packing.from_lines(Packed(*(x[:whole] for x in gathered)), self._kind.scheme)
        own = packed if self.dim() == 2 else ()  # A stack lies in the gathered tensors themselves.
        if out is None:
            return QuantizedWeight(
                packed, order, self._kind._replace(dtype=dtype, whole_length=None)
            ), own
        targets = packed_of(out.to_local() if sharding.is_distributed(out) else out)
        for target, source in zip(targets, own, strict=False):
            target.copy_(source)
        return None

    def __repr__(self) -> str:  # type: ignore[override]
        activations = f", activations={self.activations!r}" if self.activations else ""
        return (
            f"QuantizedWeight({self.format!r}, shape={tuple(self.shape)}, "
            f"group_size={self.group_size}{activations}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = saving.to_state(plain_of(self)) | {
            "dtype": self.dtype,
            "activations": self.activations,
            "transposed": self._kind.transposed,
            "is_parameter": isinstance(self, torch.nn.Parameter),
            "place": self._words.new_empty(0),  # Its device, as `map_location` changes it.
        }
        return load_quantized_weight, (state | compile_caches.pickled_only_for_a_key(),)

    def __tensor_flatten__(self) -> tuple[list[str], Kind]:
        """Name its inner tensors for the compiler.

        This calls no other function, since a compiled graph's guards run it twice on each call.
        """
        if self._order is None:
            return ["_words", "_scales"], self._kind
        return ["_words", "_scales", "_order"], self._kind

    def _stable_hash_for_caching(self) -> str:
        """Describe the weight for the key under which torch caches a compiled graph.

        The key includes a digest of our source, which decides what the graph does with a weight.
        """
        described = self._kind, self.shape, self.device, self.requires_grad, *tensors_of(self)
        return repr((compile_caches.SOURCE_DIGEST, described))

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], kind: Kind, *_: Any) -> "QuantizedWeight":
        packed = Packed(tensors["_words"], tensors["_scales"])
        return QuantizedWeight(packed, tensors.get("_order"), kind)

    @classmethod
    @dynamo.never_a_frame
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in FUNCTIONS:
            return FUNCTIONS[func](*args, **(kwargs or {}))
        with subclasses.ignoring_functions():
            return func(*for_autograd(args), **(kwargs or {}))

    @classmethod
    @dynamo.never_a_frame
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op not in OPERATORS:
            result = subclasses.decompose(op, args, kwargs)
        elif op.is_view:
            result = subclasses.run_view(op, OPERATORS[op], args, kwargs)
        else:
            result = OPERATORS[op](*args, **kwargs)
        if result is not NotImplemented:
            return result
        if any(isinstance(x, cls) for x in subclasses.aliased_arguments(op, args, kwargs)):
            raise RuntimeError(
                f"{op}: a QuantizedWeight cannot be written to, or viewed in this way; "
                "dequantize() gives an ordinary tensor, and tritongemm.dequantize(model) a model "
                "that adapters can be merged into"
            )
        args, kwargs = subclasses.map_only(cls, dense_of, (args, kwargs))
        return op(*args, **kwargs)


@functools.cache
def _meet_torch() -> None:
    """Make the changes to torch that weights need. They wait until the first weight is made."""
    subclasses.forbid_as_data(QuantizedWeight, _NOT_AS_DATA)
    for step in ON_FIRST_WEIGHT:
        step()


def tensors_of(weight: QuantizedWeight) -> dict[str, Tensor]:
    """Return the tensors that hold a weight, by the names of their attributes."""
    return {name: getattr(weight, name) for name in weight.__tensor_flatten__()[0]}


def for_autograd(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """Swap each weight for an alias, if a graph may keep it.

    `Module.to` exchanges a subclass's contents, which torch refuses while anything else holds it.
    """
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return tensors
    if not any(isinstance(x, Tensor) and x.requires_grad for x in tensors):
        return tensors
    return tuple(x.detach() if type(x) is QuantizedWeight else x for x in tensors)


def packed_of(weight: QuantizedWeight) -> Packed:
    return Packed(weight._words, weight._scales)


def plain_of(weight: QuantizedWeight) -> PlainWeight:
    """Unpack a weight to one code in each byte, in the order of its elements."""
    return replace(packing.unpack(packed_of(weight), weight._kind.scheme), order=weight._order)


def dense_of(weight: QuantizedWeight, dtype: torch.dtype | None = None) -> Tensor:
    """Decode a weight as `dequantize` does, without going through torch's dispatcher."""
    dense = packing.dequantize(packed_of(weight), weight._kind.scheme, dtype or weight._kind.dtype)
    dense = dense if weight._order is None else dense[..., weight._order.argsort()]
    return dense.mT if weight._kind.transposed else dense


def load_quantized_weight(state: dict[str, Any]) -> Tensor:
    """Rebuild a weight from its pickled state."""
    plain = saving.from_state(state, state["place"].device)
    weight: Tensor = QuantizedWeight.from_plain(plain, state["dtype"], state["activations"])
    weight = weight.mT.detach() if state["transposed"] else weight
    return torch.nn.Parameter(weight, requires_grad=False) if state["is_parameter"] else weight


load_quantized_weight.__module__ = old_paths.WEIGHT_MODULE
torch.serialization.add_safe_globals([load_quantized_weight])
