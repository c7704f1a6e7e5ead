"""A driver for the C++ runner that runs whole programs in Triton's interpreter."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_double, c_int, c_uint64, c_void_p
from types import SimpleNamespace

import torch

from tritongemm.runtime.launching import linking
from tritongemm.spec.layout import Layout

_programs = []


def linked(program, call, executable):
    """One launch, whose parameters are the call's addresses and then its numbers."""
    results = [torch.empty(*x[:1], dtype=x.dtype) for x in executable.results]
    tensors = [*call.tensors, *(results if call.out is None else [call.out])]
    layouts = [None if x is None else Layout.of(x, 0) for x in tensors]
    _programs.append((program, layouts, len(call.numbers)))
    count = len(tensors)
    launch = linking.LinkedLaunch(
        *("", len(_programs), 1, 1, 0, False),
        slots=[0] * (count + len(call.numbers)),
        pointers=[linking.PointerSlot(i, linking.Place(i, 0)) for i in range(count)],
        numbers=[linking.NumberSlot(count + i, i) for i in range(len(call.numbers))],
        comparisons=[],
        descriptors=[],
    )
    return linking.LinkedProgram(0, 0, [launch])


@CFUNCTYPE(c_int, c_void_p, c_void_p, POINTER(c_void_p), c_void_p)
def _launch(config, function, parameters, extra):
    program, layouts, numbers = _programs[function - 1]

    def tensor(position, layout):
        if not layout.span:
            return torch.empty(0, dtype=layout.dtype)
        address = c_uint64.from_address(parameters[position]).value
        memory = (ctypes.c_char * (layout.span * layout.dtype.itemsize)).from_address(address)
        return torch.frombuffer(memory, dtype=layout.dtype)

    tensors = [layout and tensor(position, layout) for position, layout in enumerate(layouts)]
    values = [c_double.from_address(parameters[len(layouts) + i]).value for i in range(numbers)]
    program(tensors, values)
    return 0


@CFUNCTYPE(c_int, POINTER(c_void_p))
def _current_context(context):
    context[0] = 1
    return 0


LIBRARY = SimpleNamespace(
    cuLaunchKernelEx=_launch,
    cuCtxGetCurrent=_current_context,
    cuTensorMapEncodeTiled=_launch,  # Neither of these is called.
    cuGetErrorString=_launch,
)
