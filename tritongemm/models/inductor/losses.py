"""Finds a head with its cross-entropy in Dynamo's graph, and calls the fused loss in their place.

This graph is as the user wrote it: it has torch's public functions, and it may change tensors in
place. The head stays in it, and is dropped later once nothing reads its logits.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx import Node

from tritongemm.compat import inductor, isolation
from tritongemm.dispatch import checks, product_operator, serializing
from tritongemm.dispatch.product import PLAIN
from tritongemm.formulas.lowering import CannotFuseError
from tritongemm.loss import chunks
from tritongemm.loss.head import Head
from tritongemm.models.accelerate import heads
from tritongemm.models.cross_entropy import CrossEntropy
from tritongemm.models.inductor import notes
from tritongemm.models.inductor.returned_logits import Returned
from tritongemm.ops.loss import linear_cross_entropy
from tritongemm.runtime import devices

LABEL = "cross_entropy"
# Steps are known by the name of their method or function. These keep the logits' values and order.
_RESHAPES = "view", "reshape", "flatten", "contiguous", "squeeze", "unsqueeze"
_CASTS = "float", "to"
_OF_ELEMENTS = "mul", "truediv", "div", "tanh", "contiguous", *_CASTS  # Deferred logits take these.
_SIZES = "size", "getattr", "dim"


class Logits(NamedTuple):
    """How the loss's input comes from a head."""

    input: Node
    weight: Node
    bias: Node | None
    is_transposed: bool  # The weight is width by vocabulary.
    steps: list[Node]  # They lead from the head to the loss.
    rows: Any = None  # An index that keeps some rows, as when the last token is left out.
    softcap: float | None = None

    @property
    def result(self) -> Node:
        """The node with the head's result. Our operator's result is first taken from a list."""
        return next(x for x in self.steps if isinstance(_example(x), Tensor))


def head_with_loss(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    *,
    is_transposed: bool,
    index: Any,
    dtype: torch.dtype,
    **options: Any,
) -> Tensor:
    """Compute a head's loss, as the graph does from now on. `options` go to the fused loss."""
    rows = input if index is None else input[index]
    rows = rows.reshape(*target.shape, rows.shape[-1])
    weight = weight.T if is_transposed else weight
    return linear_cross_entropy(rows, weight, target, linear_bias=bias, **options).to(dtype)


def fuse(module: fx.GraphModule) -> list[Returned]:
    """Fuse each loss that can be, and return the outputs that are logits of such a loss."""
    returned = []
    for node in module.graph.find_nodes(op="call_function", target=F.cross_entropy):
        with notes.or_left(LABEL):
            returned += _replace(node)
            module.recompile()
            for history in heads.in_present_trace():
                history.record_fused_by_backend()
    return returned


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _name(node: Node) -> str | None:
    """Return the name of a tensor's method, or of torch's or Python's function."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    functions = (getattr(module, str(name), None) for module in (torch, F, operator))
    is_known = node.op == "call_method" or node.target is getattr or node.target in functions
    return str(name) if is_known and "out" not in node.kwargs else None


def _replace(node: Node) -> list[Returned]:
    """Put the fused loss in place of a call of `cross_entropy`, or raise CannotFuseError."""
    call = CrossEntropy(*node.args, **node.kwargs)
    examples = call._replace(input=_example(call.input), target=_example(call.target))
    if why := examples.why_unfusable():
        raise CannotFuseError(why)

    logits = _trace_back(call.input)
    returned = list(_returned(logits, node, logits.result, steps=[]))
    # Without gradients a caller usually wants the logits, and would pay for two products.
    if returned and not (heads.in_present_trace() and _example(node).requires_grad):
        raise CannotFuseError(
            "its logits are also returned (return only the loss, or call accelerate() first)"
        )
    _check_that_nothing_comes_between(logits, node)
    _check_tensors(logits, examples.target)
    with node.graph.inserting_before(node):
        arguments = logits.input, logits.weight, logits.bias, call.target
        options = call.options | {"is_transposed": logits.is_transposed, "index": logits.rows}
        options |= {"softcap": logits.softcap, "dtype": _example(node).dtype}
        fused = node.graph.call_function(head_with_loss, arguments, options)
    fused.meta.update(node.meta)
    node.replace_all_uses_with(fused)
    node.graph.erase_node(node)
    notes.fused(LABEL, "its head")
    return returned


def _trace_back(node: Any) -> Logits:
    """Follow the logits back to their head, through the steps that the fused loss can take over."""
    classes, steps = _example(node).shape[-1], list[Node]()
    index = softcap = None
    while isinstance(node, Node) and isinstance(_example(node), Tensor):
        if not inductor.are_equal(_example(node).shape[-1:], torch.Size([classes])):
            break
        if head := _as_head(node):
            return head._replace(rows=index, softcap=softcap, steps=head.steps + steps[::-1])
        name, source = _name(node), _example(next(iter(node.args), None))
        if softcap is None and (capping := _as_soft_cap(node)):
            softcap, steps = capping[0], steps + capping[1]
        elif not isinstance(source, Tensor):
            break
        elif name == "getitem" and index is None and _keeps_whole_rows(node.args[1], source.dim()):
            index, steps = node.args[1], [*steps, node]
        # A slice is taken of the head's input, so no reshape may come before it.
        elif (name in _RESHAPES and (index is None or name == "contiguous")) or name in _CASTS:
            result = _example(node)
            if result.device != source.device or result.dtype not in (source.dtype, torch.float32):
                break
            steps.append(node)
        else:
            break
        node = steps[-1].args[0]
    raise CannotFuseError("its logits do not come straight from a linear layer")


def _as_head(node: Node) -> Logits | None:
    """Describe the node if it is a linear layer, of torch's or of ours."""
    args: Any = node.args
    if _name(node) == "linear":
        named: Any = dict(zip(("input", "weight", "bias"), args, strict=False), **node.kwargs)
        tensors = named["input"], named["weight"], named.get("bias")
        return Logits(*tensors, is_transposed=False, steps=[node])
    if _name(node) in ("matmul", "mm") and not node.kwargs:
        return Logits(args[0], args[1], bias=None, is_transposed=True, steps=[node])
    call: Any = args[0] if _name(node) == "getitem" else None
    if isinstance(call, Node) and call.target is product_operator.product:
        input, weight, bias, *_, description = cast(Any, call.args)
        if description == serializing.text(*PLAIN):
            return Logits(input, weight, bias, is_transposed=True, steps=[call, node])
    return None


def _as_soft_cap(node: Node) -> tuple[float, list[Node]] | None:
    """Return c and the nodes, from the last, if the node is `tanh(x / c) * c` in either order."""
    if _name(node) != "mul" or len(node.args) != 2:
        return None
    for tanh, cap in node.args, node.args[::-1]:
        if isinstance(tanh, Node) and _name(tanh) == "tanh" and isinstance(cap, float | int):
            quotient: Any = tanh.all_input_nodes[0]
            is_division = _name(quotient) in ("truediv", "div") and not quotient.kwargs
            if is_division and quotient.args[1:] == (cap,) and 0 < cap < float("inf"):
                return float(cap), [node, tanh, quotient]
    return None


def _keeps_whole_rows(index: Any, rank: int) -> bool:
    """Say whether an index has only constant slices, and takes all of the last dimension."""
    parts = index if isinstance(index, tuple) else (index,)
    slices = [x for x in parts if x is not Ellipsis]
    if not all(isinstance(x, slice) for x in slices):
        return False
    is_constant = not any(isinstance(y, Node) for x in slices for y in (x.start, x.stop, x.step))
    reaches_the_end = len(parts) == rank or len(slices) < len(parts)
    return is_constant and (not reaches_the_end or parts[-1] in (slice(None), Ellipsis))


def _returned(
    logits: Logits, loss: Node, node: Node, steps: list[Node] | None
) -> Iterator[Returned]:
    """Yield the outputs that follow from a node. Raise if anything else but the loss reads it.

    `steps` lead to the node from the head's result, or are None if they cannot be replayed.
    """
    for user in node.users:
        is_simple = _name(user) in _OF_ELEMENTS and user.all_input_nodes == [node]
        if user.op == "output" and steps is not None:
            tensors = tuple(x for x in (logits.input, logits.weight, logits.bias) if x is not None)
            positions = [i for i, x in enumerate(cast(Any, user.args[0])) if x is node]
            yield from (Returned(x, tensors, logits.is_transposed, steps) for x in positions)
        elif is_simple or user in logits.steps:
            later = [*steps, user] if is_simple and steps is not None else None
            yield from _returned(logits, loss, user, later)
        elif user is not loss and (_name(user) not in _SIZES or isinstance(_example(user), Tensor)):
            raise CannotFuseError("its logits are also read")


def _check_that_nothing_comes_between(logits: Logits, loss: Node) -> None:
    """Raise if the head's tensors could change before the loss, which now reads them itself."""
    steps = set(logits.steps)
    node = logits.steps[0]
    while (node := node.next) is not loss:
        if node in steps or node.op == "placeholder" or _name(node) in _SIZES:
            continue
        # What reads only labels and sizes changes no float, and what has no value sets a mode.
        examples = [_example(x) for x in node.all_input_nodes]
        reads_floats = any(isinstance(x, Tensor) and x.is_floating_point() for x in examples)
        if reads_floats or _example(node) is None:
            raise CannotFuseError("other work comes between the head and the loss")


def _check_tensors(logits: Logits, target: Tensor) -> None:
    """Raise unless the fused loss takes the head's tensors, and saves memory at their sizes."""
    tensors = [_example(x) for x in (logits.input, logits.weight, logits.bias) if x is not None]
    input, weight, *bias = tensors
    if reason := devices.why_unsupported(input.device):
        raise CannotFuseError(f"no kernel for {reason}")
    dtype = _example(logits.result).dtype  # Autocast may have changed it.
    is_plain = all(inductor.is_plain(x) for x in (*tensors, target)) and dtype in checks.FLOATS
    classes = _example(logits.result).shape[-1:]
    if not (
        is_plain and weight.dim() == 2 and all(inductor.are_equal(x.shape, classes) for x in bias)
    ):
        raise CannotFuseError(
            "its head is quantised, sharded or not a float matrix with a bias for each class"
        )
    sizes = target.shape[0], *(weight.shape[::-1] if logits.is_transposed else weight.shape)
    tokens, vocabulary, width = map(inductor.example, sizes)
    if tokens is None or vocabulary is None or width is None:
        raise CannotFuseError("its number of tokens depends on data")
    needs_grad = _example(logits.steps[-1]).requires_grad
    wanted = chunks.Wanted(*(needs_grad and x.requires_grad for x in tensors))
    with isolation.unobserved():
        rows, matrix = (
            torch.empty(x, width, dtype=dtype, device="meta") for x in (tokens, vocabulary)
        )
        _check_gain(Head(rows, matrix, None, rows, 0, 0.0, None), wanted)


def _check_gain(head: Head, wanted: chunks.Wanted) -> None:
    """Raise unless the fused loss takes less memory than Inductor would.

    At its peak, Inductor holds the logits, which turn into their gradient, and the head's
    gradients.
    """
    logits = len(head.input) * len(head.weight) * head.input.itemsize
    if logits <= chunks.SMALL_BYTES:
        raise CannotFuseError("its logits are too small to gain")
    _, held = chunks.uninitialised(head, wanted)
    chunk = min(chunks.divide(head, wanted).size / len(head.input), 1) * logits
    spare = logits - chunk - held.grad_weight.nbytes
    if spare < 0 or held.grad_input.nbytes > spare + head.weight.nbytes * wanted.weight:
        raise CannotFuseError("at this size the fused loss would take more memory")
