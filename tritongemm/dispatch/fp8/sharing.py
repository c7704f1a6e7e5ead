"""Eager layers that read one input, as queries, keys and values do, save one copy of it.

torch saves the input itself for each of them, and trusts its version counter to show a change. We
trust that counter for the saved copy too. A forward result must not rest on it, since a write
through `.data` is not counted, so each layer rounds the rows for its own forward product.
"""

import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.dispatch.fp8 import casts
from tritongemm.dispatch.fp8.casts import Copies, Rounded


class _Saved(NamedTuple):
    """It keeps nothing alive. The copy lasts for as long as autograd holds it."""

    input: weakref.ref[Tensor]
    state: Any
    by_columns: tuple[weakref.ref[Tensor], ...]


_last = threading.local()


def copies(input: Tensor, *, by_columns: bool) -> Copies:
    """Round an input of any rank, as a matrix with a row for each token."""
    matrix = input.detach().flatten(0, -2)
    if not (by_columns and _may_share(input)):
        return casts.copies(matrix, by_rows=True, by_columns=by_columns)
    state = dispatcher.version(input), input.is_cuda and torch.cuda.current_stream(input.device)
    last = getattr(_last, "saved", None)
    if last and last.input() is input and last.state == state:
        codes, scales = (x() for x in last.by_columns)
        if codes is not None and scales is not None:
            by_rows = casts.copies(matrix, by_rows=True, by_columns=False).by_rows
            return Copies(by_rows, Rounded(codes, scales))
    both = casts.copies(matrix, by_rows=True, by_columns=True)
    assert both.by_columns
    _last.saved = _Saved(weakref.ref(input), state, tuple(map(weakref.ref, both.by_columns)))
    return both


def _may_share(input: Tensor) -> bool:
    """A leaf may be a buffer that is filled anew for each step, and a graph must hold its casts."""
    if not dispatcher.is_eager() or input.is_leaf:
        return False
    return not (input.is_cuda and torch.cuda.is_current_stream_capturing())
