"""`python -m tests.runtime.launch_parameters FOLDER ARCH`: what each launcher tells the driver."""

import ctypes
import re
import sys

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from tests import calls
from tests.runtime import stand_in
from tritongemm.compat import compiler
from tritongemm.runtime import cache, loading
from tritongemm.runtime.launching import native
from tritongemm.runtime.launching.interpreted import InterpretedProgram
from tritongemm.spec.config import Config

BF16 = torch.bfloat16
BIT_85 = 1 << 21  # Of the second word.
launches, sizes = [], []


def on_launch(config, function, parameters):
    config, words = config.contents, []
    for index, size in enumerate(sizes.pop(0)):
        data = ctypes.string_at(parameters[index], size)
        words.append([int.from_bytes(data[i : i + 8], "little") for i in range(0, size, 8)])
    attributes = [config.attributes[i] for i in range(config.attribute_count)]
    flags = [(x.id, x.value[0] & 1) for x in attributes]
    launches.append(([*config.grid, *config.block, config.shared_bytes, flags], words))


def parameter_sizes(kernel):
    """In bytes, from the PTX."""
    entry = re.search(r"\.entry \w+\((.*?)\n\)", kernel.asm["ptx"], re.S)[1]
    found = re.findall(r"\.param[^,]*?\.[a-z](\d+)\b[^,\[]*(?:\[(\d+)\])?", entry)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def recorded(kernels, call, run):
    """The launches, with each address as a place in a tensor or in the workspace."""
    launches.clear()
    sizes[:] = map(parameter_sizes, kernels)
    storages = [x.untyped_storage() for x in (*call.tensors, *run()) if x is not None]

    def in_a_tensor(word):
        for index, x in enumerate(storages):
            if 0 <= word - x.data_ptr() < x.nbytes():
                return index, word - x.data_ptr()
        return None

    firsts = [words[0] for _, parameters in launches for words in parameters]
    in_workspace = [x for x in firsts if 2**44 < x < 2**48 and not in_a_tensor(x)]
    for _, parameters in launches:
        for words in parameters:
            offset = (
                ("workspace", words[0] - min(in_workspace)) if words[0] in in_workspace else None
            )
            words[0] = in_a_tensor(words[0]) or offset or words[0]
    return launches[:]


def by_triton(call, program, kernels):
    results = [torch.empty(shape, dtype=dtype) for shape, dtype in cache.find(call).results]
    interpreted = InterpretedProgram(program)
    workspace = torch.empty(interpreted._places.workspace_bytes, dtype=torch.uint8)
    tensors = [*call.tensors, *results, workspace]
    for launch, kernel in zip(program, kernels, strict=True):
        names = launch.function.arg_names
        args = [interpreted._value(launch.arguments[x], tensors, call.numbers) for x in names]
        kernel.metadata = kernel.metadata._replace(launch_pdl=True)
        kernel[launch.blocks, 1, 1](*args, stream=0)
    return results


def cases():
    def empty(*shape):
        return torch.empty(shape, dtype=BF16)

    a, (gate, up), ends = empty(200, 512), empty(2, 40, 512).mT, torch.tensor([9, 150])
    small = Config("general", 64, 16, 128, 3, 4, splits=2, swap=True)
    tma = Config("persistent", 64, 64, 128, 3, 4)
    yield calls.dense(a[:5], gate, empty(40), 0.5, -3.0), small
    yield calls.dense(a[:, 1:], gate[1:]), Config("persistent", 64, 64, 128, 3, 4, repack=True)
    yield calls.grouped(a, empty(2, 512, 40), ends), tma
    for pair in (gate, up), (up, gate):
        yield calls.fused(a, pair[0], None, "silu", pair[1], saves=True), tma


def check(call, arch):
    program, binaries = loading._program(cache.find(call).problem, call.config)
    kernels = [compiler.compile_in_triton(wanted) for _, wanted in binaries]
    in_python = recorded(kernels, call, lambda: cache.run(call))
    assert in_python == recorded(kernels, call, lambda: native.run_below_autograd(call))
    assert len(in_python) == len(program)

    for (launch, ours), (config, theirs) in zip(
        in_python, recorded(kernels, call, lambda: by_triton(call, program, kernels)), strict=True
    ):
        assert launch == config
        descriptors = [index for index, words in enumerate(ours) if len(words) > 1]
        for index in descriptors:
            # Only a is too large to need Blackwell's work-around, which this Triton leaves out.
            is_large = index == 0
            assert bool(ours[index][1] & BIT_85) == (arch < 100 or is_large), index
            ours[index][1] |= BIT_85
        if call.operation.name == "fused":  # No kernel reads the pair's stride from its parameter.
            ours[descriptors[1] + 4] = theirs[descriptors[1] + 4]
        assert ours == theirs, (call.config, ours, theirs)


def main(folder, arch):
    stand_in.install(folder, on_launch, arch)
    active = CudaDriver()
    active.get_current_device, active.get_current_stream = lambda: 0, lambda _: 0
    active.get_device_capability = lambda _: divmod(arch, 10)
    triton.runtime.driver.set_active(active)
    for call, config in cases():
        check(call._replace(config=config), arch)
        print(config)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
