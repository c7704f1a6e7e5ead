"""The real compiler and runners on CPU tensors, with `libcuda.c` in place of the driver."""

import contextlib
import ctypes
import dataclasses
import os
import re
import subprocess
from pathlib import Path

import torch
import triton

from tests import calls
from tritongemm.compat import cuda
from tritongemm.runtime import devices
from tritongemm.runtime.launching import driver, native
from tritongemm.tuning import timing

ON_LAUNCH = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(driver.LaunchConfig), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


def install(folder, on_launch, arch=90):
    """For the rest of this process."""
    source = Path(__file__).with_name("libcuda.c").read_text()
    # Triton's own modules must find every function that they name.
    backend = Path(triton.__file__).parent / "backends/nvidia"
    text = "".join(file.read_text() for file in backend.glob("driver.*[cy]"))
    names = {x + end for x in re.findall(r"\b(cu[A-Z]\w+)\(", text) for end in ("", "_v2")}
    source += "".join(f"int {x}() {{ return 0; }}\n" for x in names if f"int {x}(" not in source)
    file = Path(folder, "libcuda.so.1")
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", file, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    library = ctypes.CDLL(file, ctypes.RTLD_GLOBAL)
    library.callback = ON_LAUNCH(on_launch)
    address = ctypes.cast(library.callback, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(library, "on_launch").value = address

    gpu, allocator, connect = (
        dataclasses.replace(calls.gpu(arch), sms=8),
        cuda.allocator,
        native._connect,
    )
    driver.library = lambda: library
    devices.describe = lambda _: gpu
    devices.why_unsupported = lambda _: None
    devices.selected = lambda _: contextlib.nullcontext()
    cuda.current_stream = lambda _: 0
    cuda.allocator = lambda shape, dtype, _: allocator(shape, dtype, torch.device("cpu"))
    timing.is_possible = lambda: True
    native._connect = lambda module: connect(module, on_cpu=True)
