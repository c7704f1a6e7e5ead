"""What the backend tells `stats()`: which steps it fused, and why it left others to Inductor."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tritongemm.compat import compile_notes, inductor
from tritongemm.formulas.lowering import CannotFuseError
from tritongemm.runtime.call import NoKernelError
from tritongemm.runtime.statistics import FAILED, FUSED, INDUCTOR

log = logging.getLogger("tritongemm")


def fused(label: str, what: str) -> None:
    compile_notes.add(label, FUSED, f"with {what}")


def left(label: str, why: str) -> None:
    compile_notes.add(label, INDUCTOR, why)


@contextmanager
def or_left(label: str, *, strict: bool = False) -> Iterator[None]:
    """Turn an error in the block into a note, so that Inductor compiles those nodes as they are.

    The block must therefore change the graph only once nothing more can fail.
    """
    try:
        yield
    except NoKernelError as error:
        if strict:
            raise NoKernelError(f"{error}, and strict=True forbids calling torch") from None
        left(label, str(error).partition(": ")[2])
    except CannotFuseError as error:
        left(label, str(error))
    except Exception as error:
        log.debug("%s: %s", label, FAILED, exc_info=True)
        left(label, f"{FAILED}: {error!r:.200}")


def shape_text(shape: Sequence[Any]) -> str:
    """Write a shape as `8×64`, with each dynamic size as in the call that is being compiled."""
    return "×".join(str(inductor.example(size) or size) for size in shape)
