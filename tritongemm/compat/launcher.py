"""Triton's launcher, given a kernel's parameters in the form that the driver takes.

Left to itself it walks over the constants, asks the driver about each pointer and encodes each
TMA descriptor at every launch. That takes longer than the launch. Here the walk is done once, and
written down as one expression, such as `run(132, 1, 1, stream, ..., args[0].data_ptr(), 4096)`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import triton
from torch import Tensor
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

from tritongemm.compat.compiler import VERSION, Binary, Tiling, is_tiled

_TMA_TF32 = 11  # CU_TENSOR_MAP_DATA_TYPE_TFLOAT32.


def load(
    binary: Binary, blocks: int, args: Sequence[Any], fixed: Sequence[Any]
) -> Callable[[int, Sequence[Any]], None]:
    """Load onto the current GPU. The result launches on a stream, with arguments like `args`."""
    with binary.lock:
        kernel = binary.compile()
        metadata = kernel.metadata
        types, expressions = zip(*parameters(binary, args, fixed), strict=True)
        # Triton builds its launcher from these two.
        kernel.src = SimpleNamespace(signature=dict(enumerate(sum(types, ()))))
        kernel.metadata = metadata._replace(tensordesc_meta=None)
        try:
            kernel._init_handles()  # Reading `run` would raise OutOfResources only once.
        finally:
            kernel.metadata = metadata

    run, handles = kernel.run, [kernel.packed_metadata, None, None, None]
    if VERSION == (3, 6):  # Its wrapper only looks for scratch memory, which no kernel here has.
        run, handles = run.launch, [False, metadata.launch_pdl, None, None, *handles]
    listed = ", ".join([*map(repr, (kernel.function, *handles)), *expressions])
    source = f"lambda stream, args: run({blocks}, 1, 1, stream, {listed})"
    return eval(source, {"run": run, "encode": _encode})


def parameters(
    binary: Binary, args: Sequence[Any], fixed: Sequence[Any]
) -> Iterator[tuple[tuple[str, ...], str]]:
    """For each value that is not compiled in: its types, and the expression that gives it."""
    descriptors = iter(binary.compile().metadata.tensordesc_meta or ())

    def walk(value: Any, kind: Any, name: str | None) -> Iterator[tuple[tuple[str, ...], str]]:
        if is_tiled(value):
            compiled, rank = next(descriptors), len(value[0].shape)
            element = TMA_DTYPE_DEVICE_TO_HOST[compiled["elem_type"]]
            layout = compiled["swizzle"], compiled["elem_size"], element, *compiled["block_size"]
            types = "nvTmaDesc", *["i32"] * rank, *["i64"] * rank
            yield types, f"*encode({layout}, {name}[0], {name}[1].data_ptr())"
        elif isinstance(kind, tuple):
            for index, pair in enumerate(zip(value, kind, strict=True)):
                yield from walk(*pair, name and f"{name}[{index}]")
        elif isinstance(value, Tensor):
            yield ("u64",), f"{name}.data_ptr()"
        elif kind != "constexpr":
            yield (kind,), name or repr(value)

    kinds = tuple(binary.source.signature.values())
    yield from walk(tuple(args), kinds[: len(args)], "args")
    yield from walk(tuple(fixed), kinds[len(args) :], None)


# torch's allocator hands out the same addresses again and again. An entry holds no tensor.
@functools.lru_cache(4096)
def _encode(layout: tuple[int, ...], tiling: Tiling, address: int) -> tuple[Any, ...]:
    swizzle, size, element, *box = layout
    utils = triton.runtime.driver.active.utils
    fill = getattr(utils, "fill_tma_descriptor_tiled", None) or utils.fill_tma_descriptor
    element = _TMA_TF32 if tiling.tf32 else element
    encoded = fill(address, swizzle, size, element, box, tiling.shape, tiling.strides, 0)
    return encoded, *tiling.shape, *tiling.strides
