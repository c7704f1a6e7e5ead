"""Tunes a suite's cases from an empty store, in a random order, before any of them is timed.

Real lengths arrive in no order, and what a user gets must not depend on which came first.
"""

import os
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from unittest.mock import patch

import torch

from perf.measuring.cases import Case
from tritongemm.runtime import ahead, cache
from tritongemm.tuning import evidence
from tritongemm.tuning.cost import screening


@contextmanager
def empty_store() -> Iterator[None]:
    """Within this context nothing has been tuned yet, and the user's own store is left alone."""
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


def make_shuffled(cases: Sequence[Case], call: Callable[[Case], None]) -> None:
    """Make the call once for each case, in a random order that differs between runs."""
    for case in random.sample(cases, len(cases)):
        with suppress(torch.OutOfMemoryError):  # It is reported when the case comes to be timed.
            call(case)
