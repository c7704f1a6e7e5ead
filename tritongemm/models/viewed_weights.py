"""Which weights a model's code reshapes or slices. A `QuantizedWeight` has no such views.

A model cannot be run while it loads, so this reads the source of each module's `forward`. A mistake
costs no accuracy: a weight that is listed in vain stays dense, and one that is missed raises an
error when it is viewed.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Iterator

from torch import nn

# The methods of a tensor that give a view of another shape, as indexing does.
VIEWS = frozenset(
    {"chunk", "flatten", "narrow", "reshape", "split", "squeeze", "tensor_split", "unbind"}
    | {"unflatten", "unsqueeze", "view", "view_as", "reshape_as"}
)
# The attributes and methods that give a `QuantizedWeight` again.
SAME_WEIGHT = frozenset(
    {"T", "mT", "t", "transpose", "permute", "data", "detach", "contiguous", "clone"}
    | {"to", "type", "type_as", "float", "half", "bfloat16"}
)


def viewed_weights(model: nn.Module) -> set[str]:
    """Name the `weight` parameters that their own module, or one above it, views."""
    names = set()
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        names |= {prefix + name for name in _viewed_in(module, "forward", visited=set())}
    return names


def _viewed_in(module: nn.Module, method: str, visited: set[str]) -> Iterator[str]:
    """Name the weights that a method views, itself or through the module's other methods."""
    visited.add(method)
    for definition in _definitions(type(module), method):
        variables: dict[str, str] = {}  # Those that hold a weight, with its name.
        for node in _reachable(definition, module):
            match node:
                case ast.Assign([ast.Name(variable)], value) if name := _weight(value, variables):
                    variables[variable] = name
                case ast.Subscript(value) if name := _weight(value, variables):
                    yield name
                case ast.Call(ast.Attribute(owner, view), arguments) if view in VIEWS:
                    # A view may also be written as a function: `torch.chunk(weight, 2)`.
                    is_function = isinstance(owner, ast.Name) and owner.id == "torch"
                    tensor = arguments[0] if is_function and arguments else owner
                    if name := _weight(tensor, variables):
                        yield name
                case ast.Call(ast.Attribute(ast.Name("self"), called)) if called not in visited:
                    yield from _viewed_in(module, called, visited)


def _definitions(cls: type, method: str) -> list[ast.AST]:
    """Parse the method in each class that defines it, since one may call `super()`."""
    functions = [vars(base).get(method) for base in cls.__mro__]
    return [_syntax_tree(function) for function in functions if inspect.isfunction(function)]


@functools.lru_cache(maxsize=256)  # A model repeats a few dozen methods in each of its layers.
def _syntax_tree(function: Callable[..., object]) -> ast.AST:
    """Parse a function. One without source, as when typed at a prompt, gives an empty tree."""
    try:
        source = inspect.getsource(function)
        return ast.parse(f"class _:\n{source}" if source[0].isspace() else source)
    except (OSError, TypeError, SyntaxError):
        return ast.parse("")


def _reachable(node: ast.AST, module: nn.Module) -> Iterator[ast.AST]:
    """Yield the nodes in the source's order, less the branches that the settings rule out.

    Many models slice their weights only under `if self.config.pretraining_tp > 1`.
    """
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and (is_taken := _decided(node.test, module)) is not None:
        children = [*(node.body if is_taken else node.orelse)]
    for child in children:
        yield from _reachable(child, module)


def _decided(condition: ast.expr, module: nn.Module) -> bool | None:
    """Evaluate a condition that only compares the module's settings. Any other gives None."""
    for node in ast.walk(condition):
        match node:
            case ast.Call() | ast.Attribute(attr="training"):
                return None
            case ast.Name(name) if name != "self":
                return None
    try:
        return bool(eval(compile(ast.Expression(condition), "", "eval"), {"self": module}))
    except Exception:  # It reads something that the module has only once it is loaded.
        return None


def _weight(node: ast.expr, variables: dict[str, str]) -> str | None:
    """Name, within `self`, the weight that an expression stands for, if it is one."""
    match node:
        case ast.Name(variable):
            return variables.get(variable)
        case ast.Attribute(_, "weight") if (text := ast.unparse(node)).startswith("self."):
            return text.removeprefix("self.")
        case ast.Attribute(owner, step) | ast.Call(ast.Attribute(owner, step)) if (
            step in SAME_WEIGHT
        ):
            return _weight(owner, variables)
    return None
