"""The products of a graph, whichever operator each is written with."""

import operator
from typing import Any, NamedTuple

from torch.fx import Node

from tritongemm.compat import inductor
from tritongemm.dispatch import product_operator, results
from tritongemm.dispatch.description import COMPILED, OPERANDS, SECOND_PRODUCT
from tritongemm.dispatch.product import Product
from tritongemm.formulas.expression import Expression, tensor
from tritongemm.formulas.reductions import PRODUCT
from tritongemm.models.inductor import nodes
from tritongemm.models.inductor.nodes import aten, value

# torch's own products, with the names of their arguments.
TORCHS = {
    aten.mm.default: ("a", "b"),
    aten.bmm.default: ("a", "b"),
    aten.addmm.default: ("bias", "a", "b"),
    aten.baddbmm.default: ("bias", "a", "b"),
    inductor.GROUPED_MM: ("a", "b", "offsets"),
}
_SECOND = {"b": "second_b", "b_scales": "second_b_scales", "bias": "second_bias"}


class Head(NamedTuple):
    """A product in the graph, or two products of one input that a single launch could compute."""

    calls: tuple[Node, ...]
    product: Product  # It describes the first call.
    tensors: dict[str, Node]  # By their names in a product. The formula's inputs are among them.
    results: dict[Node, Expression]  # Each is a function of the products and those inputs.

    @property
    def place(self) -> Node:
        """The node before which the launch goes."""
        return self.calls[0]

    @property
    def shape(self) -> Any:
        return value(next(iter(self.results))).shape

    @property
    def is_ours(self) -> bool:
        """Whether the user has asked for our kernels, as through `accelerate()`."""
        return self.place.target is product_operator.product

    @property
    def operands(self) -> dict[str, Node]:
        return {name: x for name, x in self.tensors.items() if name in OPERANDS}

    @property
    def inputs(self) -> dict[str, Node]:
        return {name: x for name, x in self.tensors.items() if name not in OPERANDS}

    @property
    def takes_an_epilogue(self) -> bool:
        """Whether steps may be fused into it. With groups they would gain nothing.

        No kernel for groups hides an epilogue behind its MMAs.
        """
        return "offsets" not in self.tensors and not value(self.tensors["a"]).is_complex()


def is_product(node: Node) -> bool:
    return node.target in TORCHS or node.target is product_operator.product


def has_autocasts_dtype(node: Node) -> bool:
    """Say whether Inductor noted a product's dtype under an autocast that will not apply.

    The dtypes of all that follows it are then wrong too.
    """
    if node.target not in TORCHS or node.target is inductor.GROUPED_MM:
        return False
    a = node.args[TORCHS[node.target].index("a")]
    return value(node).dtype != value(a).dtype


def find(node: Node) -> Head | None:
    """Describe a product's node, or return None if it has something that a `Head` cannot hold."""
    head = _of_ours(node) if node.target is product_operator.product else _of_torchs(node)
    if head is None or not head.results:
        return None
    return head if all(map(nodes.is_tensor, (*head.tensors.values(), *head.results))) else None


def _of_torchs(node: Node) -> Head | None:
    names = TORCHS[node.target]  # type: ignore[index]
    options = *node.args[len(names) :], *node.kwargs.values()
    if any(x not in (None, 1) for x in options):  # Such as alpha, or another dtype.
        return None
    tensors: dict[str, Any] = {
        k: x for k, x in zip(names, node.args, strict=False) if x is not None
    }
    if not (nodes.is_tensor(node) and nodes.is_contiguous(value(node))):
        return None
    product = Product(COMPILED, ("offsets",) * ("offsets" in tensors))
    return Head((node,), product, tensors, {node: _first(tensors)})


def _of_ours(node: Node) -> Head | None:
    arguments: Any = node.args
    call = product_operator.call_from(*arguments)
    product, tensors = call.operation, call.operation.named(call.tensors)
    is_fp8 = product.is_scaled or product.rounds_to_fp8
    is_plain = product.formula is None and not (product.has_factors or is_fp8)
    if not is_plain or product.wanted or (product.takes_weights and not product.quantization):
        return None
    heads = {PRODUCT: _first(tensors)}
    heads |= {SECOND_PRODUCT: tensor(SECOND_PRODUCT)} if "second_b" in tensors else {}
    outputs = product.outputs(tensors, heads)
    if any(x.target is not operator.getitem for x in node.users):
        return None
    return Head((node,), product, tensors, {x: outputs[x.args[1]] for x in node.users})


def _first(tensors: dict[str, Node]) -> Expression:
    """Return the expression of the first product, with its bias if it has one."""
    return tensor(PRODUCT) + tensor("bias") if "bias" in tensors else tensor(PRODUCT)


def paired(head: Head) -> Head | None:
    """Return the head with the next library call, if that multiplies the same input alike."""
    node = nodes.next_library_call(head.place)
    other = find(node) if is_product(node) and not nodes.mutates_between(head.place, node) else None
    if not (other and _is_single(head) and _is_single(other) and head.product == other.product):
        return None
    seconds = {name: x for name, x in other.tensors.items() if name != "a"}
    weights = {name: x for name, x in seconds.items() if name != "bias"}
    if not (
        head.is_ours == other.is_ours
        and nodes.are_same(head.tensors["a"], other.tensors["a"])
        and all(_are_laid_out_alike(head.tensors[name], x) for name, x in weights.items())
        and all(nodes.can_move_before(x, head.place) for x in seconds.values())
    ):
        return None
    second = tensor(SECOND_PRODUCT)
    second = second + tensor(_SECOND["bias"]) if "bias" in seconds else second
    tensors = head.tensors | {_SECOND[name]: x for name, x in seconds.items()}
    both = head.results | dict.fromkeys(other.results, second)
    return Head((head.place, node), head.product, tensors, both)


def _is_single(head: Head) -> bool:
    """Say whether it is one input through one weight, with at most a bias."""
    product = head.product
    is_plain = head.tensors.keys() <= {"a", *_SECOND} and not (product.activation or product.saves)
    return is_plain and head.takes_an_epilogue and has_one_weight(head)


def has_one_weight(head: Head) -> bool:
    """Say whether b is one matrix, so that a's rows may be given any shape."""
    named = {name: value(x) for name, x in head.tensors.items()}
    like = named["a"]
    return inductor.on_fakes(like, results.dense_stand_ins, head.product, named)["b"].dim() == 2


def _are_laid_out_alike(first: Node, second: Node) -> bool:
    x, y = value(first), value(second)
    sizes = (*x.shape, *x.stride()), (*y.shape, *y.stride())
    return x.dtype == y.dtype and inductor.are_equal(*sizes)
