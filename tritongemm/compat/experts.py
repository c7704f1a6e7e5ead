"""How transformers runs the experts of a mixture. Importing this does not import transformers."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

GATE = "_apply_gate"  # The method that runs between the two products.
STOCK = "transformers."  # The start of the name of each of its modules.
SHARED = "transformers.integrations.moe"  # Where the forwards that serve every model are defined.


class Implementations(NamedTuple):
    """The functions among which a module's forward chooses, by its config."""

    registered: Mapping[str, Callable[..., Any]]
    own: Callable[..., Any]  # The class's own loop over its experts, which is called "eager".

    def chosen(self, module: Any) -> Callable[..., Any]:
        return self.registered.get(module.config._experts_implementation, self.own)


def is_experts(module: Any) -> bool:
    """Whether it holds stacks of experts, and runs them by the model's `experts_implementation`."""
    return hasattr(module, "is_concatenated")


def activation(module: Any) -> Callable[..., Any]:
    """Return the experts' own step between their two products, with its gate if it has one."""
    return getattr(module, GATE) if module.has_gate else module.act_fn


def has_stock_gate(module: Any) -> bool:
    """Whether the method between the two products is one that transformers defines."""
    return GATE not in vars(module) and source(getattr(type(module), GATE)).startswith(STOCK)


def norm(module: Any) -> Callable[..., Any] | None:
    """Return any step after the second product. It takes the rows, and the expert of each."""
    has_norm = getattr(module, "has_post_expert_norm", False)  # Older releases lack the flag.
    return module._apply_post_expert_norm if has_norm else None


def switches(module: Any) -> dict[str, bool]:
    """Return the flags that describe the experts, without those that change as they are used."""
    passing = "training", "_is_hf_initialized", "_is_expert_parallel"
    return {name: x for name, x in vars(module).items() if type(x) is bool and name not in passing}


def source(function: Any) -> str:
    """Name the module that has a function's code. A wrapper copies `__module__`, but not this."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def implementations(module: Any) -> Implementations | None:
    """Return a module's choices, or None if `use_experts_implementation` did not make it."""
    forward = type(module).forward
    if source(forward) != SHARED or not hasattr(module, GATE):
        return None
    variables = inspect.getclosurevars(forward).nonlocals
    return Implementations(variables["experts_interface"], variables["original_forward"])
