"""Making the key of a graph in torch's compile caches depend on our source.

AOTAutograd's cache knows an operator only by its name, yet it stores the operator's derivative and
decomposition. After an upgrade it would go on serving the old ones.
"""

import hashlib
from pathlib import Path
from typing import Any

import torch
import triton.language as tl
from torch._library.triton import triton_ops_to_kernels
from triton import JITFunction


def _digest_of_the_package() -> str:
    files = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


# It is taken on import, because an upgrade may replace the files while this process runs.
SOURCE_DIGEST = _digest_of_the_package()
_DIGEST_FOR_TRITON = tl.constexpr(SOURCE_DIGEST)


@JITFunction
def _stands_for_our_source() -> Any:
    """This never runs. torch hashes its text, and the constants that it names."""
    return _DIGEST_FOR_TRITON


def key_by_our_source(op: Any) -> None:
    """Put the digest into the key of each graph that holds this operator, and of no other graph.

    The one thing that torch adds to a key for an operator is the source of its Triton kernels.
    """
    triton_ops_to_kernels[op.name()] = [_stands_for_our_source]


def pickled_only_for_a_key() -> dict[str, str]:
    """Return what a tensor subclass adds to its pickle, so that a graph's key has the digest.

    torch 2.11 keys a graph by the pickles of such inputs. Later releases call their
    `_stable_hash_for_caching` instead.
    """
    return {"source": SOURCE_DIGEST} if torch._guards.TracingContext.try_get() else {}
