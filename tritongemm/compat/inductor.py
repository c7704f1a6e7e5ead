"""The private parts of Inductor that the compile backend needs.

Importing Inductor takes seconds, so only the backend imports this module.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor import config, cudagraph_trees, lowering
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from tritongemm.compat.compile_caches import SOURCE_DIGEST

_SLOT = "post_grad_custom_post_pass"  # It runs after Inductor's own patterns.
aten = torch.ops.aten
# Inductor has lowerings for these, but they call a library or a template.
_LIBRARY_CALLS = (
    *(aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._int_mm, aten._scaled_mm),
    *(aten._grouped_mm, aten._scaled_grouped_mm, aten.convolution, aten.convolution_backward),
)
GROUPED_MM, UNSAFE_VIEW = aten._grouped_mm.default, aten._unsafe_view.default


class _Passes(CustomGraphPass):
    """The user's own passes, and then ours. torch 2.11 has room for only one."""

    def __init__(self, theirs: Any, ours: Callable[[fx.Graph], None], key: str) -> None:
        self.theirs = list(theirs) if isinstance(theirs, list | tuple) else [theirs] * bool(theirs)
        self.ours, self.key = ours, key

    def __call__(self, graph: fx.Graph, is_inference: bool = False) -> None:
        for each in self.theirs:
            is_told = "is_inference" in inspect.signature(each).parameters
            each(graph, **({"is_inference": is_inference} if is_told else {}))
        self.ours(graph)

    def uuid(self) -> Any:
        """Return what Inductor's cache is keyed by. With None it is not used."""
        keys = [x.uuid() if isinstance(x, CustomGraphPass) else None for x in self.theirs]
        return (SOURCE_DIGEST, self.key, *keys) if all(keys) else None


def _base_of_passes() -> type:
    """Return `_Passes`, as the kind that later releases tell if a graph is for inference."""
    from torch._inductor import custom_graph_pass

    aware = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", None)
    return type("Passes", (_Passes, aware), {"__module__": __name__}) if aware else _Passes


Passes = _base_of_passes()


def compile(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None,
    options: dict[str, Any],
    graph_pass: Callable[[fx.Graph], None],
    pass_key: str,
    our_function: Callable[..., Any],
) -> Any:
    """Compile as the default backend does, with one more pass.

    `pass_key` is all that the pass depends on besides our source. The graph may call
    `our_function`, for which torch would otherwise not cache it.
    """
    compiler = torch._TorchCompileInductorWrapper(mode, options, dynamic=None)
    settings = compiler.config
    theirs = settings.get(_SLOT, getattr(config, _SLOT))
    cacheable = settings.get("unsafe_marked_cacheable_functions") or {}
    settings[_SLOT] = Passes(theirs, graph_pass, pass_key)
    settings["unsafe_marked_cacheable_functions"] = {
        **config.unsafe_marked_cacheable_functions,
        **cacheable,
        f"{our_function.__module__}.{our_function.__name__}": SOURCE_DIGEST,
    }
    return compiler(module, inputs)


def reset() -> None:
    """Free the CUDA graphs, as the default backend does in `torch.compiler.reset()`."""
    cudagraph_trees.reset_cudagraph_trees()


def keeps_every_rounding() -> bool:
    """Say whether the user has asked for the casts between steps, which formulas leave out."""
    return bool(config.emulate_precision_casts)


def has_cpp_wrapper() -> bool:
    """Say whether Inductor wraps its code in C++, from which our operator cannot be called.

    That wrapper can pass on neither the operator's description nor its list of results.
    """
    return bool(config.cpp_wrapper)


def is_freed_after_use(node: fx.Node) -> bool:
    """Say whether a value's memory is freed once its last reader has run.

    Of a graph's inputs, the caller still holds all but those that were saved for backward.
    """
    return node.op != "placeholder" or not node.name.startswith(("primals_", "arg", "tangents"))


def generates_code_for(target: Any) -> bool:
    """Say whether an operator becomes part of one of Inductor's own fused kernels."""
    is_lowered = target in lowering.lowerings and target not in lowering.fallbacks
    return is_lowered and is_operator(target) and target.overloadpacket not in _LIBRARY_CALLS


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def mutates(target: Any) -> bool:
    return is_operator(target) and target._schema.is_mutable


def are_equal(x: Any, y: Any) -> bool:
    """Say whether two sizes, or two shapes, are equal at every length. It adds no guard."""
    return statically_known_true(sym_eq(x, y))


def example(size: Any) -> Any:
    """Return a size in the call that is being compiled, or None if it depends on the data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def is_fixed(size: Any) -> bool:
    """Say whether a size is the same in every call of the graph."""
    return are_equal(size, example(size))


def is_plain(example_value: Any) -> bool:
    """Say whether a value of Dynamo's graph is an ordinary tensor, and not of a subclass."""
    return type(example_value) is FakeTensor and example_value.layout == torch.strided


def on_fakes(like: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function on fake tensors, which are of the same graph as `like`."""
    with like.fake_mode, enable_python_dispatcher():
        return function(*args)
