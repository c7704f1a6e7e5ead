"""Recognising another library's code by the call stack.

Some code needs an answer of its own from our layers or weights, and offers no hook for that. A
global hook would slow down or break other people's modules.
"""

import inspect
import traceback


def is_inside(package: str, *functions: str) -> bool:
    """Whether a function of one of these names, from this package, is among the callers."""
    return any(
        frame.f_code.co_name in functions
        and frame.f_globals.get("__name__", "").startswith(f"{package}.")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
