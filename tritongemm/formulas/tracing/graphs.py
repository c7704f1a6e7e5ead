"""Builds the FX graph of a function, by watching the operators that it calls on stand-ins."""

from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.utils.weak import WeakTensorKeyDictionary

from tritongemm.compat import isolation, tracing
from tritongemm.compat.tracing import DECOMPOSITIONS
from tritongemm.formulas.lowering import LOWERINGS, REDUCTION_LOWERINGS, UNTAGGED, CannotFuseError
from tritongemm.formulas.translation import check_dtype, operator_name
from tritongemm.spec.formula import MAX_STEPS

aten = torch.ops.aten
_PROMOTE = torch.ops.prims.convert_element_type.default  # It changes a dtype without rounding.


class GraphBuilder(tracing.TorchDispatchMode):
    """Adds a node for each operator that can be translated, and decomposes the others."""

    def __init__(self, stand_ins: list[Tensor]) -> None:
        super().__init__()
        self._graph = Graph()
        self._nodes = WeakTensorKeyDictionary()  # The node that has each tensor's present value.
        for x in stand_ins:
            self._nodes[x] = self._graph.placeholder("argument")
            self._nodes[x].meta["val"] = x
        self._shared = stand_ins[1:]  # A write to one of these would show somewhere else.
        self._caller_has_grad = torch.is_grad_enabled()
        # Inference mode turns forward mode off as well, as an `autograd.Function` does.
        self._caller_has_tangents = not tracing.is_in_autograd_function()
        self._is_decomposing = False
        self.may_reduce = False  # StandInMode sets it for each torch function.

    def node(self, x: Any) -> Any:
        """Give a tensor's node. Anything else stands for itself in a graph."""
        if isinstance(x, Tensor) and x not in self._nodes:
            raise CannotFuseError("a tensor that is not an argument (pass it as one)")
        return self._nodes[x] if isinstance(x, Tensor) else x

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with isolation.without_torch_function():  # TorchScript's calls do not pass StandInMode.
            return self._operator(op, operator_name(op), args, kwargs or {})

    def _operator(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Add an operator's node, break the operator into simpler ones, or refuse it."""
        if name in ("_local_scalar_dense", "is_nonzero", "equal"):
            raise CannotFuseError("a branch on data, or another use of a tensor as a Python value")
        if self._caller_has_grad and torch.is_inference_mode_enabled():
            raise CannotFuseError("inference_mode (use no_grad)")
        if self._caller_has_tangents and tracing.is_in_autograd_function():
            raise CannotFuseError("an autograd.Function (use detach() to shape a gradient)")
        if name == "lift_fresh" and args[0].numel() == 1:  # It makes torch.tensor(2.0).
            return self._add(aten.scalar_tensor.default, [args[0].item()], {}, args[0])
        if "out" in kwargs:
            raise CannotFuseError(f"{name} with out=")
        if name.endswith("_") and not name.endswith("__"):
            return self._in_place(name, args, kwargs)
        if name == "_to_copy" and self._is_decomposing:  # Only the function's own casts round.
            op, args, kwargs = _PROMOTE, (*args, kwargs.get("dtype", args[0].dtype)), {}
        if name not in LOWERINGS and tracing.is_composite(op):  # Unless autograd has broken it up.
            with self:
                return op.decompose(*args, **kwargs)
        if name in LOWERINGS or (name in REDUCTION_LOWERINGS and self.may_reduce):
            # A stand-in has one element, so that is what `topk` takes from it.
            fitted = (args[0], 1, *args[2:]) if name == "topk" and args[1] >= 0 else args
            return self._add(op, args, kwargs, op(*fitted, **kwargs))
        if name in REDUCTION_LOWERINGS:
            raise CannotFuseError(f"{name} as a step of another function")
        if op not in DECOMPOSITIONS or not (torch.Tag.pointwise in op.tags or name in UNTAGGED):
            raise CannotFuseError(f"{name}, which is not an operation that it knows")
        was_decomposing, self._is_decomposing = self._is_decomposing, True
        try:
            with self:
                return DECOMPOSITIONS[op](*args, **kwargs)
        finally:
            self._is_decomposing = was_decomposing

    def _add(self, op: Any, args: Any, kwargs: Any, val: Any) -> Any:
        """Add the node of a call whose result is `val`, and return a stand-in for that."""
        if len(self._graph.nodes) > MAX_STEPS:  # The function may never end.
            raise CannotFuseError(f"more than {MAX_STEPS} steps")
        keywords = {key: self.node(x) for key, x in kwargs.items()}
        node = self._graph.call_function(op, tuple(map(self.node, args)), keywords)
        node.meta.update(val=val, no_grad=self._stops_gradients())
        if isinstance(val, tuple):
            return tuple(self._add(getitem, (node, place), {}, x) for place, x in enumerate(val))
        if val.numel() != 1 or val.is_complex():
            raise CannotFuseError(f"{operator_name(op)} to {val.dtype} of shape {tuple(val.shape)}")
        check_dtype(val.dtype)
        # It holds a one, so that no later integer division meets a zero.
        result = torch.ones((1,) * val.dim(), dtype=val.dtype, device="cpu")
        self._nodes[result] = node
        if getattr(op, "is_view", False) and not self._is_decomposing:
            self._shared += [args[0], result]
        return result

    def _stops_gradients(self) -> bool:
        """Say whether the function itself has turned grad mode off."""
        return self._caller_has_grad and not torch.is_grad_enabled()

    def _in_place(self, name: str, args: Any, kwargs: Any) -> Tensor:
        """Add the operator's pure form, whose node the changed tensor has from now on."""
        target, pure = args[0], getattr(aten, name.removesuffix("_"), None)
        if pure is None or any(target is x for x in self._shared):
            raise CannotFuseError(f"{name} on an argument, or on a tensor that has a view")
        before = self.node(target)
        is_stopped = before.meta.get("no_grad") or before.target is aten.detach.default
        if target.is_floating_point() and not is_stopped and self._stops_gradients():
            # torch would change the value, and keep the gradient of the old one.
            raise CannotFuseError(f"{name} under no_grad (write x + (y - x).detach())")
        with self:
            result = pure(*args, **kwargs)
        if result.dtype != target.dtype:
            result = self._add(_PROMOTE, (result, target.dtype), {}, target)
        self._nodes[target] = self._nodes[result]
        return target
