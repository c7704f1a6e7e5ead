"""Counts the cases that met each kernel, rewrite, format, epilogue and runner.

It watches the runners, so it knows what was launched. conftest.py prints the sums.
"""

import contextlib
import math
from collections import Counter, defaultdict

from tests.kernels.compile_for import launchable
from tests.kernels.properties.epilogues import WRITTEN
from tests.ops.test_scaled import SCALINGS
from tests.spying import record_launches
from tritongemm import rewrites
from tritongemm.formulas.operators import ACTIVATIONS
from tritongemm.kernels import KERNELS
from tritongemm.rewrites import unaligned
from tritongemm.runtime.launching import native
from tritongemm.runtime.settings import PRECISIONS
from tritongemm.runtime.tuned import Tuned
from tritongemm.spec.sizes import dtype_name
from tritongemm.weights.formats import FORMATS

REWRITES_BY_KERNEL = {
    "complex_copy": "complex64",
    "repack": "repack",
    "unpack": "unpack",
    "fp8_rows": "fp8_input",
    "split_k_sum": "split_k",
}
BUILT_IN = ["bias", "residual", "up", "saved", *ACTIVATIONS]  # As `Problem.features` has them.
PART_STEPS = ["part_sum", "part_max", "part_min", "part_first"]
# The report names any of these that no case met.
EXPECTED = {
    "runners": ["Python", "C++"],
    "kernels": sorted(launchable()),
    "rewrites": [*REWRITES_BY_KERNEL.values(), "fold", "unaligned", "peel", "swap", "triangle"],
    "dtypes": [
        *("float16", "bfloat16", "float64", "int8", "float8_e4m3fn", "float8_e5m2"),
        *(f"float32 {precision}" for precision in PRECISIONS),
    ],
    "scalings": SCALINGS,
    "formats": [f"{name} {route}" for name in FORMATS for route in ("packed", "unpacked")],
    "weights": [
        *("zero points", "act-order", "a partial group", "whole rows", "groups of 128"),
        *("experts", "summed across", "fp8 activations"),
    ],
    "epilogues": [
        *("alpha and beta", *BUILT_IN, *WRITTEN, *PART_STEPS),
        *(f"gradient of {name}" for name in [*ACTIVATIONS, *WRITTEN]),
    ],
}


class Tally:
    def __init__(self, monkeypatch):
        self._counts = Counter({(group, x): 0 for group in EXPECTED for x in EXPECTED[group]})
        self._seen, self._launches = set(), record_launches(monkeypatch.setattr)
        in_python, in_cpp = Tuned.__call__, native.run_below_autograd

        def watch_python(executable, call, out):
            before = len(self._launches)
            results = in_python(executable, call, out)
            if launched := self._launches[before:]:
                self._seen.update(_facts(executable, call, launched))
            return results

        def watch_cpp(call):
            if results := in_cpp(call):
                self._seen.add(("runners", "C++"))
            return results

        monkeypatch.setattr(Tuned, "__call__", watch_python)
        monkeypatch.setattr(native, "run_below_autograd", watch_cpp)

    @contextlib.contextmanager
    def case(self, operator, weights):
        """It counts if the block raises nothing."""
        self._seen = {("operators", operator), *(("weights", x) for x in weights)}
        self._launches.clear()
        yield
        assert self._launches
        kernels = {("kernels", name) for name in self._launches}
        self._counts.update({("runners", "Python"), *kernels, *self._seen})

    def by_group(self):
        """In plain dictionaries, which can go from one of xdist's processes to another."""
        groups = defaultdict(dict)
        for (group, name), count in self._counts.items():
            groups[group][name] = count
        return dict(groups)


def _facts(executable, call, launched):
    """Pairs of a group and a name, for a call that has launched these kernels."""
    problem = executable.problem
    groups = {
        "rewrites": _rewrites(executable, launched),
        "epilogues": _epilogues(problem, call.operation),
    }
    if problem.epilogue.formula.reads_product:
        name = dtype_name(problem.dtype)
        groups["dtypes"] = [f"{name} {problem.arithmetic}" if name == "float32" else name]
    if getattr(call.operation, "is_scaled", False):
        groups["scalings"] = [_scaling(problem)]
    if packing := problem.b.packing:
        groups["formats"] = [f"{packing.format} {'unpacked' if 'unpack' in launched else 'packed'}"]
        groups["weights"] = _those_that_hold(
            {
                f"groups of {packing.group_size}" if packing.group_size else "whole rows": True,
                "experts": problem.groups,
                "summed across": not problem.b.layout.column_major,
            }
        )
    if "fp8_rows" in launched:
        groups["weights"] = ["fp8 activations"]
    return [(group, name) for group, names in groups.items() for name in names]


def _those_that_hold(conditions):
    return [name for name, holds in conditions.items() if holds]


def _rewrites(executable, launched):
    problem, config = executable.problem, executable.choice.config
    matrices = math.prod(executable.results[0].shape[:-2])
    return _those_that_hold(
        {
            **{rewrite: kernel in launched for kernel, rewrite in REWRITES_BY_KERNEL.items()},
            "fold": problem.batch < matrices,  # Only where a batch joined the rows or the columns.
            "unaligned": unaligned.is_trivial(problem) and not problem.b.packing,
            "peel": config.peel and sum(name in KERNELS for name in launched) > 1,
            "swap": config.swap,
            "triangle": rewrites.inner_problem(problem, config).triangular,
        }
    )


def _epilogues(problem, operation):
    if problem.epilogue.formula.parts:
        return [x.operator for x in problem.epilogue.formula.steps if x.operator in PART_STEPS]
    if operation.formula is not None:
        return [operation.name]
    built_in = [name for name in problem.features if name in BUILT_IN]
    return built_in + ["alpha and beta"] * bool(problem.epilogue.formula.numbers)


def _scaling(problem):
    if problem.scales_each_step:
        return "blocks"
    inputs = dict(zip(problem.epilogue.formula.inputs, problem.epilogue.inputs, strict=True))
    varying = sum(any(inputs[name].strides) for name in ("scale_a", "scale_b"))
    return ["tensor", "mixed", "lines"][varying]
