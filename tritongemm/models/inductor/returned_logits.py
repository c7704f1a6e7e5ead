"""Logits that a graph returns beside its loss, after `accelerate()` has allowed them to wait.

The compiled graph returns the head's tensors in their place. Outside it, those become logits that
are computed only if something reads them, as in an eager call.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, fx
from torch.fx import Node

from tritongemm.models.accelerate import heads


class Returned(NamedTuple):
    position: int  # Among the graph's outputs.
    tensors: tuple[Node, ...]  # The head's input and weight, and any bias.
    is_transposed: bool  # The weight is width by vocabulary.
    steps: list[Node]  # From the head's result to the output. Their other arguments are constants.


@contextmanager
def left_out(module: fx.GraphModule, returned: list[Returned]) -> Iterator[None]:
    """Have the graph return the heads' tensors last, and None for the logits.

    The change is undone because DDP runs the graph again, to learn the inputs of its next part.
    """
    output = module.graph.output_node()
    before: Any = output.args
    if returned:
        positions = {x.position for x in returned}
        kept = [None if position in positions else x for position, x in enumerate(before[0])]
        output.args = ((*kept, *(tensor for x in returned for tensor in x.tensors)),)
        module.recompile()
    yield
    if returned:
        output.args = before
        module.recompile()


def put_back(compiled: Callable[..., Any], returned: list[Returned]) -> Callable[..., Any]:
    """Return a function that has the outputs of the original graph."""
    owners = heads.in_present_trace()
    # Nodes would keep the whole graph alive, with its fake tensors.
    plans = [(x.position, len(x.tensors), x.is_transposed, _replay(x.steps)) for x in returned]

    def run(*args: Any) -> Any:
        outputs = list(compiled(*args))
        for position, count, is_transposed, replay in reversed(plans):
            (input, weight, *bias), outputs = outputs[-count:], outputs[:-count]
            weight = weight.T if is_transposed else weight
            tensors = input, weight, bias[0] if bias else None
            outputs[position] = heads.deferred(owners, tensors, replay)
        return outputs

    return run if returned else compiled


def _replay(steps: list[Node]) -> Callable[[Tensor], Tensor]:
    graph = fx.Graph()
    values = [graph.placeholder("logits")]
    for step in steps:
        args, kwargs = fx.map_arg((step.args, step.kwargs), lambda _: values[-1])
        values.append(graph.create_node(step.op, step.target, args, kwargs))
    graph.output(values[-1])
    return fx.GraphModule({}, graph).forward
