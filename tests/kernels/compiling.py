"""`python -m tests.kernels.compiling [ARCH ...]`: compile and check our kernels, with no GPU.

All the binaries for all the supported GPUs would take ten minutes, so this compiles a sample:

- every kernel, for every GPU;
- every decoder for the oldest GPU, whose assembler knows the fewest instructions;
- every tile in Gluon, since that language changes most from one release of Triton to the next;
- some of the other tiles and kinds of problem. Each release of Triton draws those anew.

For each ARCH that is given, such as 90, it compiles everything. It then also compiles each tile
that nearly fills a GPU's shared memory for that GPU (sm_89 stands for sm_86), and each other tile
and kind of problem for one GPU.
"""

import dataclasses
import os
import random
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.calls import SHARED_KB, gpu
from tests.kernels import compile_for, compile_loss, compile_moe
from tritongemm import rewrites
from tritongemm.compat import compiler
from tritongemm.compat.interpreter import TRITON_VERSION
from tritongemm.kernels import KERNELS
from tritongemm.runtime.compiling import binaries
from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem

# The share of shared memory, by its kernel's own estimate, past which a tile may not really fit.
NEARLY_FULL = 0.9
# With more steps, or with reductions both ways, an epilogue may have too many values at once.
LONG_FORMULA = 20
DRAWN = 60  # So many binaries are compiled besides those that are needed. They take a minute.
IN_GLUON = "specialised", "specialised_packed"
DECODING_KERNELS = "packed", "unpack"


class Job(NamedTuple):
    """One binary for one GPU."""

    wanted: compiler.Specialisation
    subject: object  # What it is a test of. Its twins for the other GPUs have the same subject.
    problem: Problem | None = None  # The kernels with one config have no problem and no config.
    config: Config | None = None

    @property
    def kernel(self):
        return self.wanted.function.__name__.removeprefix("tritongemm_")

    @property
    def is_main_loop(self):
        return self.config is not None and self.kernel == self.config.kernel

    @property
    def is_nearly_full(self):
        if not self.is_main_loop:
            return False
        inner = rewrites.inner_problem(self.problem, self.config)
        estimate = KERNELS[self.kernel].shared_bytes(inner, self.config)
        return estimate > NEARLY_FULL * self.problem.device.shared_bytes

    @property
    def title(self):
        title = f"sm_{self.wanted.arch} {self.kernel}"
        if self.kernel in DECODING_KERNELS:
            title += f" {self.problem.b.packing.format} {self.problem.dtype}"
        return title


def all_jobs(arch):
    def jobs(problem, config, variant):
        for wanted in compile_for.specialisations(problem, config):
            anywhere = dataclasses.replace(problem, device=None)
            yield Job(wanted, (anywhere, variant, wanted.function), problem, config)

    for problem, config in compile_for.tiles(arch):
        yield from jobs(problem, config, variant=config)
    for problem, config in compile_for.other_problems(arch):
        yield from jobs(problem, config, variant=None)
    for problem, config in [*compile_for.specialised(arch), *compile_for.specialised_packed(arch)]:
        yield from jobs(problem, config, variant=config)
    for problem, config in compile_for.decoders(arch):
        yield from (x for x in jobs(problem, config, variant=None) if x.kernel in DECODING_KERNELS)
    for problem, config in compile_moe.products(arch):
        yield from jobs(problem, config, variant=None)
    fixed = compile_loss.launches(gpu(arch)) + compile_moe.launches(gpu(arch))
    for launch in [*fixed, *compile_for.fp8_casts(arch)]:
        anywhere = launch._replace(arguments=launch.arguments | {"PDL": False})
        yield Job(binaries.specialise(launch, arch), binaries.specialise(anywhere, arch=0).key())


def shuffled_jobs():
    jobs = [job for arch in SHARED_KB for job in all_jobs(arch)]
    random.Random(str(TRITON_VERSION)).shuffle(jobs)
    return jobs


def kernel_shown(job):
    """A job shows its kernel on its GPU, and on the oldest GPU its decoder too."""
    facts = {(job.wanted.arch, job.kernel)}
    return facts | {job.title} if job.wanted.arch == min(SHARED_KB) else facts


def completed(chosen, jobs, shows):
    """The chosen jobs, and then each one that shows something which none before it has."""
    chosen, shown = list(chosen), set().union(*map(shows, chosen))
    for job in jobs:
        if not shows(job) <= shown:
            chosen.append(job)
            shown |= shows(job)
    return chosen


def small_sample():
    jobs = shuffled_jobs()
    in_gluon = [job for job in jobs if job.kernel in IN_GLUON]
    return completed(in_gluon + jobs[:DRAWN], jobs, kernel_shown)


def large_sample(in_full):
    def is_required(job):
        # sm_86 has the shared memory of sm_89, and Triton lays it out in the same way.
        return job.wanted.arch in in_full or (job.is_nearly_full and job.wanted.arch != 86)

    jobs = shuffled_jobs()
    required = list(filter(is_required, jobs))
    return completed(required, jobs, lambda job: kernel_shown(job) | {job.subject})


def check(job):
    binary = compiler.compile_in_triton(job.wanted)
    problem, name = job.problem, f"{job.title}, {job.problem} [{job.config}]"
    used = binary.metadata.shared
    assert used <= gpu(job.wanted.arch).shared_bytes, f"{name} needs {used} bytes"
    if not job.is_main_loop:
        return
    ptx = binary.asm["ptx"]
    if problem.dtype.itemsize <= 2 and problem.k and job.kernel != "thin":
        assert "mma" in ptx, f"{name} has no tensor-core instruction"
    if {"gelu", "silu"} & set(problem.features):
        assert "tanh.approx" in ptx, f"{name} has lost its activation"
    if "bias" in problem.features and job.config.steps(problem) == 1:
        first_sums = re.findall(r"tt\.dot \S+, \S+, (\S+)", binary.asm.get("ttir", ""))
        zeros = re.findall(r"(\S+) = arith.constant dense<0", binary.asm.get("ttir", ""))
        assert {x.rstrip(",") for x in first_sums} <= set(zeros), f"{name} starts from its bias"
    if job.kernel == "packed":
        check_decoding(binary.asm["ttgir"], ptx, problem, name)
    if job.kernel in IN_GLUON:
        check_barriers(binary.asm["ttgir"], name)
        formula = problem.epilogue.formula
        check_assembly(ptx, name, len(formula.steps) > LONG_FORMULA or len(formula.parts) > 1)


def check_barriers(ir, name):
    """Each barrier that is initialised is waited on, or passed to the warps that do."""
    allocations = list(re.finditer(r"(%\S+) = ttg.local_alloc [^\n]*x1xi64", ir))
    assert allocations
    for allocation in allocations:
        value = re.escape(allocation[1])
        scope = re.split(rf"{value} = ", ir[allocation.end() :])[0]
        barriers = set(re.findall(rf"(%\S+) = ttg.memdesc_index {value}\[", scope))
        made, awaited = (re.findall(rf"ttng.{x}_barrier (%\w+)", scope) for x in ("init", "wait"))
        is_passed = re.search(rf"ttg.warp_specialize\([^\n]*{value}[,)]", scope)
        is_used = is_passed or barriers.intersection(awaited)
        assert is_used or barriers.isdisjoint(made), f"{name} has a barrier inside a buffer"


def check_assembly(ptx, name, may_spill):
    """Only the assembler's own report shows either fault."""
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as source:
        print(ptx, file=source, flush=True)
        options = "--verbose", "--gpu-name=sm_90a", "--fmad=false", "--output-file", os.devnull
        command = compiler.get_ptxas(90).path, *options, source.name
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "serialized" not in report, f"{name} runs its MMAs one at a time"
    assert "setmaxnreg" not in report, f"{name} does not move registers to its warpgroups"
    assert may_spill or " 0 bytes spill stores" in report, f"{name} spills: {report}"


def check_decoding(ir, ptx, problem, name):
    """What the packed kernel counts on Triton's compiler for."""
    assert not re.search(r"wgmma.wait_group\S* [1-9]", ptx), f"{name} leaves an MMA running"
    if "mma.sync" in ptx:
        assert set(re.findall(r"kWidth = (\d+)", ir)) == {"4"}, f"{name} sums in another order"
    if problem.b.layout.column_major and not problem.device.has_tensor_memory:
        assert not re.search(r"local_alloc %", ir), f"{name} stores an operand"


def main(in_full):
    sample = large_sample(in_full) if in_full else small_sample()
    jobs = {job.wanted.key(): job for job in sample}.values()
    with ThreadPoolExecutor(max(os.cpu_count() // 2, 1)) as pool:  # Other tests run meanwhile.
        for job, _ in zip(jobs, pool.map(check, jobs), strict=True):
            print(job.title)


if __name__ == "__main__":
    main(in_full=[int(arch) for arch in sys.argv[1:]])
