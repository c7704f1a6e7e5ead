"""Eager layers that read one input, as queries, keys and values do, save one copy of it.

Each still rounds the input itself, since a write through `.data` or by a user's kernel leaves no
trace. But the copy that the first layer saved then takes the new one's memory, and frees its own.
That is what torch does too: it saves the input for each layer, and so has only its latest values.
"""

import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.dispatch.fp8.casts import Rounded


class _Saved(NamedTuple):
    """The copy that a layer saved last. The references are weak, so only autograd keeps it."""

    input: weakref.ref[Tensor]
    state: Any  # The input's version and shape, and the stream.
    copy: tuple[weakref.ref[Tensor], ...]


_last = threading.local()


def shared(input: Tensor, copy: Rounded) -> Rounded:
    """Return the tensors that a layer should save for this new copy of its input."""
    # A leaf may be a buffer that is filled anew for each step. A graph needs fixed addresses.
    is_capturing = input.is_cuda and torch.cuda.is_current_stream_capturing()
    if input.is_leaf or is_capturing:
        return copy
    stream = input.is_cuda and torch.cuda.current_stream(input.device)
    state, last = (dispatcher.version(input), input.shape, stream), getattr(_last, "saved", None)
    if last and last.input() is input and last.state == state:
        codes, scales = (x() for x in last.copy)
        if codes is not None and scales is not None:
            codes.data, scales.data = copy
            return Rounded(codes, scales)
    _last.saved = _Saved(weakref.ref(input), state, tuple(map(weakref.ref, copy)))
    return copy
