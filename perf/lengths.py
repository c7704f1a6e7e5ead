"""Real lengths arrive in no order, and what a user gets must not depend on which came first."""

import os
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from unittest.mock import patch

import torch

import tritongemm
from perf import operands
from perf.suites import Case
from tritongemm.runtime import ahead, cache
from tritongemm.tuning import evidence
from tritongemm.tuning.cost import screening


@contextmanager
def empty_store() -> Iterator[None]:
    """Within it, nothing has been tuned yet, and the user's own store is left alone."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        patch.dict(os.environ, TRITONGEMM_CACHE_DIR=folder),
    ):
        _forget_choices()
        try:
            yield
        finally:
            _forget_choices()


def _forget_choices() -> None:
    cache.clear()
    evidence.forget()
    screening.clear()
    ahead.forget()


def multiply(case: Case) -> None:
    tritongemm.matmul(*operands.draw(case))


def first_calls(cases: Sequence[Case], call: Callable[[Case], None]) -> None:
    """Make each call once, in a random order that differs between runs. Nothing is timed yet."""
    for case in random.sample(cases, len(cases)):
        with suppress(torch.OutOfMemoryError):  # It is reported when the case comes to be timed.
            call(case)
