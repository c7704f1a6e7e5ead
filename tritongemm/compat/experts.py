"""How transformers runs the experts of a mixture. Importing this does not import transformers."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

GATE = "_apply_gate"  # The method that runs between the two products.
SHARED = "transformers.integrations.moe"  # Where the forwards that serve every model are defined.


class Implementations(NamedTuple):
    """The functions among which a module's forward chooses, by its config."""

    registered: Mapping[str, Callable[..., Any]]
    own: Callable[..., Any]  # The class's own loop over its experts, which is called "eager".

    def chosen(self, module: Any) -> Callable[..., Any]:
        return self.registered.get(module.config._experts_implementation, self.own)


def source(function: Any) -> str:
    """The module whose code a Python function is. A wrapper copies `__module__`, but not this."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def implementations(module: Any) -> Implementations | None:
    """None unless its forward is the one that `use_experts_implementation` makes."""
    forward = type(module).forward
    if source(forward) != SHARED or not hasattr(module, GATE):
        return None
    variables = inspect.getclosurevars(forward).nonlocals
    return Implementations(variables["experts_interface"], variables["original_forward"])
