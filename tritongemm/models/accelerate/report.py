"""What was changed and what was left, as a table."""

import inspect
from collections import defaultdict

from torch import nn

from tritongemm.compat import modules
from tritongemm.models.accelerate import forwards
from tritongemm.models.accelerate.assumptions import first_broken
from tritongemm.models.accelerate.forwards import Forward, Replacement
from tritongemm.models.accelerate.heads import OnlySometimes
from tritongemm.models.accelerate.survey import Survey

Entry = tuple[nn.Module, str]


def describe(survey: Survey, quantized: list[Entry]) -> str:
    """Describe things as they are now: a replacement that no longer runs counts as left."""
    changed, left = [], list(survey.left)
    present = set(survey.model.modules())
    for module, forward in survey.forwards.items():
        lost = _why_lost(forward) if module in present else "it is no longer in the model"
        for what, why in _states(survey, forward).items():
            why = lost or why
            if why:
                left.append((module, f"not {what}: {why}"))
            if not why or isinstance(why, OnlySometimes):
                changed.append((module, what))
    sections = {"Changed": changed + [x for x in quantized if x[0] in present], "Left": left}
    lines = []
    for title, entries in sections.items():
        lines += [f"{title}:" if entries else f"{title}: nothing", *_table(survey, entries)]
    return "\n".join(lines)


def _why_lost(forward: Forward) -> str | None:
    """Say why calls of the module no longer reach the forward that we gave it, if they do not."""
    module = forward.module
    if type(module).forward is not forward.original:
        return "its class has another forward now"
    if forwards.under_wrappers(module) is forward.function:
        return None
    if forwards.installed(module):
        return "a later call of accelerate() has taken over"
    if is_unwrapped(module):
        return "its own forward was put back; call accelerate() again"
    if any(x.why_unused for x in forward.replacements):
        return None  # It knows for itself whether calls come through.
    return "another library has replaced its forward"


def is_unwrapped(module: nn.Module) -> bool:
    """Whether its forward is that of its class, or what lies under that one's decorators.

    accelerate's `unwrap_model(keep_fp32_wrapper=False)` strips every wrapper, ours included.
    """
    function, of_class = getattr(module.forward, "__func__", None), type(module).forward
    return function is of_class or function is inspect.unwrap(of_class)


def _states(survey: Survey, forward: Forward) -> dict[str, str | None]:
    """For each kind of replacement, say why none of that kind is in use."""
    states: dict[str, str | None] = {}
    for x in forward.replacements:
        why = _why_unused(survey, forward.module, x)
        states[x.what] = why and states.get(x.what, why)
    return states


def _why_unused(survey: Survey, module: nn.Module, replacement: Replacement) -> str | None:
    broken = first_broken(module, replacement.assumptions)
    if not broken:
        return replacement.why_unused() if replacement.why_unused else None
    name, inner = ".".join(broken.path) or "it", modules.inside(module, broken.path)
    if inner is None:
        return f"{name} was removed"
    if inner in survey.names:
        return f"{name} {broken.otherwise}"
    if any(x in survey.names for x in inner.modules()):
        return f"{name} is now inside an adapter or another wrapper"
    return f"{name} was replaced; call accelerate() again"


def _table(survey: Survey, entries: list[Entry]) -> list[str]:
    """Lay out entries in two columns. Modules whose names differ only in an index share a line."""
    groups = defaultdict(list)
    for module, text in dict.fromkeys(entries):
        name = survey.names[module] or type(module).__name__
        pattern = ".".join("*" if part.isdigit() else part for part in name.split("."))
        groups[pattern, text].append(name)
    rows = [
        (names[0] if len(names) == 1 else f"{pattern} ({len(names)})", text)
        for (pattern, text), names in groups.items()
    ]
    width = max((len(name) for name, _ in rows), default=0)
    return [f"  {name:{width}}  {text}" for name, text in rows]
