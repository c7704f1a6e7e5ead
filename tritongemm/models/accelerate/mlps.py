"""A layer with the activation after it, and gated pairs of layers, each as one kernel.

A stretch of the forward's graph that starts at a layer and has one result is read as a formula of
the layers' outputs. It is replaced only if that formula is exactly one that a kernel computes.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from tritongemm.compat import modules
from tritongemm.models.accelerate import (
    assumptions,
    forwards,
    graphs,
    polynomials,
    samples,
    spellings,
)
from tritongemm.models.accelerate.assumptions import Assumption, Path, Skippable
from tritongemm.models.accelerate.forwards import Replacement
from tritongemm.models.accelerate.layers import Layer
from tritongemm.ops.linear import gated_linear, linear

# A sample has an input of this shape, and layers whose outputs can be split into halves.
SAMPLE_SHAPE, SAMPLE_OUTPUTS = (3, 14, 5), 26


class Fusion(NamedTuple):
    """A call of one of our functions that can take the place of a stretch of the graph."""

    function: Callable[..., Tensor]  # It takes the input, the layers' weights, and any bias.
    layers: tuple[fx.Node, ...]  # The layers' calls, in the order of the function's weights.
    keywords: dict[str, Any]

    @property
    def what(self) -> str:
        kind = "layer" if self.function is linear else "gated layers"
        return f"{kind} with {self.keywords['activation']}"


class Match(NamedTuple):
    """A stretch of the graph, with the fusion that computes the same."""

    stretch: list[fx.Node]  # Consecutive nodes. Only the last is used outside them.
    fusion: Fusion
    has_power: bool  # One of the steps is `pow`.


def packed_gated_linear(input: Tensor, weight: Tensor, *, gate: int, **options: Any) -> Tensor:
    """Run a gated pair that shares one weight. `gate` says which half gets the activation."""
    halves = weight.chunk(2)
    return gated_linear(input, halves[gate], halves[1 - gate], **options)


def widened_like_a_power(x: Tensor) -> Tensor:
    """Cast to float32 under CUDA's autocast, as that does for a power and the steps after it."""
    is_widened = x.is_cuda and x.dtype != torch.float64 and torch.is_autocast_enabled("cuda")
    return x.float() if is_widened else x


def replacements(
    module: nn.Module, layers: Mapping[nn.Module, Layer], skippable: Skippable
) -> list[Replacement]:
    """Return the fused forward, if any, or one for each mode if it reads `self.training`."""
    traces = [graphs.trace(module)]
    if "training" in traces[0].assumptions:
        traces.append(graphs.trace(module, training=not module.training))
    found = [_Fuser(module, trace, layers, skippable).replacement() for trace in traces]
    return list(filter(None, found))


class _Fuser:
    """Rewrites the graph of one trace."""

    def __init__(
        self,
        module: nn.Module,
        trace: graphs.Trace,
        layers: Mapping[nn.Module, Layer],
        skippable: Skippable,
    ) -> None:
        self.trace, self.skippable = trace, skippable
        called = [node.target for node in trace.graph.nodes if node.op == "call_module"]
        self.children = {name: module.get_submodule(name) for name in called}
        self.layers = {name: layers[x] for name, x in self.children.items() if x in layers}

    def replacement(self) -> Replacement | None:
        """Fuse every match, and return the new graph as a forward. Return None if none is found."""
        done: list[str] = []
        assumed: list[Assumption] = []
        fused: set[fx.Node] = set()
        for start in list(self.trace.graph.nodes):
            if start not in fused and self._is_layer(start) and (match := self._match(start)):
                assumed += self._assumptions(match)
                self._replace(match)
                fused.update(match.stretch)
                done.append(self.layers[start.target].described(match.fusion.what))
        if not done:
            return None
        # That a skipped child is there follows from what is assumed about it.
        skipped = {node.target for node in fused if node.op == "call_module"}
        assumed += [x for name, x in self.trace.assumptions.items() if name not in skipped]
        run = graphs.as_function(self.trace.graph)
        takes = forwards.exactly_tensors(self.trace.arguments)
        return Replacement(", ".join(dict.fromkeys(done)), run, takes, assumed)

    def _is_layer(self, node: fx.Node) -> bool:
        is_call = node.op == "call_module" and len(node.args) == 1 and not node.kwargs
        return is_call and node.target in self.layers and isinstance(node.args[0], fx.Node)

    def _match(self, start: fx.Node) -> Match | None:
        """Return the longest match from this layer, so a gate wins over its activation alone."""
        return next(filter(self._agrees, reversed(list(self._matches(start)))), None)

    def _matches(self, start: fx.Node) -> Iterator[Match]:
        """Read on from a layer for as long as every step is understood."""
        reader = spellings.Reader(self.children)
        outputs: dict[fx.Node, polynomials.Polynomial] = {}  # A variable for each layer's call.
        stretch: list[fx.Node] = []
        node = start
        while True:
            if self._is_layer(node) and node.args == start.args:
                outputs[node] = reader.values[node] = polynomials.variable(f"y{len(outputs)}")
            else:
                try:
                    reader.read(node)
                except polynomials.NoMatchError:
                    return
            is_closed = all(x.users and set(x.users) <= {*stretch, node} for x in stretch)
            stretch = [*stretch, node]
            if is_closed and (fusion := self._fusion(reader.values[node], outputs)):
                yield Match(stretch, fusion, reader.has_power)
            node = node.next

    def _fusion(
        self, formula: object, outputs: dict[fx.Node, polynomials.Polynomial]
    ) -> Fusion | None:
        """Return the kernel that computes this formula of the layers' outputs, if there is one."""
        if not isinstance(formula, polynomials.Polynomial):
            return None
        calls, values = tuple(outputs), tuple(outputs.values())
        if len(calls) == 1 and (activation := spellings.activation(formula, *values)):
            return Fusion(linear, calls, {"activation": activation})

        layers = {self.children[str(x.target)]: self.layers[x.target] for x in calls}
        (width, *_), *unlike = {(x.outputs, x.inputs, x.precision) for x in layers.values()}
        if unlike or any(layer.has_bias(child) for child, layer in layers.items()):
            return None
        is_packed = len(calls) == 1 and width % 2 == 0
        pair = spellings.halves(*values) if is_packed else values
        for gate in range(2) if len(pair) == 2 else ():
            if activation := spellings.activation(formula, pair[gate], pair[1 - gate]):
                keywords = {"activation": activation}
                if is_packed:
                    return Fusion(packed_gated_linear, calls, keywords | {"gate": gate})
                return Fusion(gated_linear, (calls[gate], calls[1 - gate]), keywords)
        return None

    def _agrees(self, match: Match) -> bool:
        """Whether the fusion gives what the stretch itself does, on a sample."""
        stretch, fusion, _ = match

        def original(x: Tensor, *tensors: Tensor) -> Tensor:
            weights = dict(zip(fusion.layers, tensors, strict=False))
            biases = tensors[len(weights) :]
            values: dict[fx.Node, Any] = {stretch[0].all_input_nodes[0]: x}
            for node in stretch:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                if callable(node.target):
                    values[node] = node.target(*args, **kwargs)
                elif node.op == "call_method":
                    values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
                elif node in weights:
                    values[node] = F.linear(x, weights[node], *biases)
                else:
                    child = self.children[node.target]
                    values[node] = type(child).forward(child, *args)
            return values[stretch[-1]]

        tensors = [samples.weight(SAMPLE_OUTPUTS, SAMPLE_SHAPE[-1]) for _ in fusion.layers]
        tensors += [samples.weight(SAMPLE_OUTPUTS)] if fusion.function is linear else []
        ours = partial(fusion.function, **fusion.keywords)
        return samples.agree(original, ours, [samples.rows(*SAMPLE_SHAPE), *tensors])

    def _assumptions(self, match: Match) -> Iterator[Assumption]:
        """Yield what must still hold of the children that a fusion no longer calls."""
        function = match.fusion.function
        for node in match.stretch:
            if node.op != "call_module":
                continue
            child, layer = self.children[node.target], self.layers.get(node.target)
            read = layer.assumptions if layer else graphs.trace(child).assumptions.values()
            own = [self.skippable(child), *read]
            if layer and layer.reads_bias:
                no_bias = assumptions.no_parameter("bias")
                own.append(layer.usual_bias() if function is linear else no_bias)
            if layer and function is packed_gated_linear:
                own.append(assumptions.plain_weight())
            yield from assumptions.under(_path(node), own)
        if function is gated_linear:
            yield _equally_large(*map(_path, match.fusion.layers))

    def _replace(self, match: Match) -> None:
        """Put the fusion's call in the graph, in place of its stretch."""
        graph, (stretch, fusion, has_power) = self.trace.graph, match
        with graph.inserting_before(stretch[0]):
            # They are read in the forward's order, since a parametrisation may draw random numbers.
            tensors = {x: self._tensors(x, fusion) for x in stretch if x in fusion.layers}
            args = *stretch[0].args, *(x for call in fusion.layers for x in tensors[call])
            precision = self.layers[fusion.layers[0].target].precision
            keywords = fusion.keywords | {"precision": precision}
            fused = graph.call_function(fusion.function, args, keywords)
            # A layer would only cast it back, so the usual MLP is spared the pass.
            if has_power and not all(map(self._is_layer, stretch[-1].users)):
                fused = graph.call_function(widened_like_a_power, (fused,))
        stretch[-1].replace_all_uses_with(fused)
        for node in reversed(stretch):
            graph.erase_node(node)

    def _tensors(self, call: fx.Node, fusion: Fusion) -> list[fx.Node]:
        """Add nodes for a layer's weight, and for its bias if the kernel takes one."""
        graph, layer = self.trace.graph, self.layers[call.target]
        weight = graph.get_attr(f"{call.target}.weight")
        tensors = [graph.call_method("t", (weight,)) if layer.is_transposed else weight]
        if fusion.function is linear and layer.reads_bias:
            tensors.append(graph.get_attr(f"{call.target}.bias"))
        return tensors


def _path(call: fx.Node) -> Path:
    return tuple(str(call.target).split("."))


def _equally_large(gate: Path, up: Path) -> Assumption:
    """Assume that two gated layers are of one size, since the kernel does not broadcast."""

    def holds(module: nn.Module) -> bool:
        first = modules.stored(modules.inside(module, gate), "weight")
        second = modules.stored(modules.inside(module, up), "weight")
        return first is None or second is None or first.numel() == second.numel()

    return Assumption(holds, "has gated layers of two sizes")
