"""Fitting the cost model finds the constants of a GPU that the model describes exactly."""

from dataclasses import replace

import numpy as np
import pytest

from perf import fit
from tests.calls import gpu, plain
from tests.reference import python
from tritongemm.tuning import folder
from tritongemm.tuning.cost import estimates, fitted, hopper

OTHER = {"mma_rate": 3e12, "dram_rate": 1.5e12, "persistent.launch_seconds": 4e-6}


def test_it_recovers_another_gpu(monkeypatch):
    monkeypatch.setattr(fit, "ROUNDS", 5)
    problems = [plain(90, *shape) for shape in fit.SHAPES]
    unit = [
        fit.Timing(x, c, 1.0) for x in problems for c in estimates.ranked(x)[:60:2] if not c.peel
    ]
    seconds = np.exp(fit.errors(fitted.with_constants(gpu(90), OTHER), unit))
    timings = [x._replace(seconds=taken) for x, taken in zip(unit, seconds, strict=True)]
    found = fit.fit(gpu(90), timings)
    assert {x: fitted.constants(found)[x] for x in OTHER} == pytest.approx(OTHER, rel=0.1)
    assert found.costs.float64_rate == pytest.approx(gpu(90).costs.float64_rate)
    assert "mma_rate" in fit.report(gpu(90), found, timings)


def test_saved_constants_are_for_that_gpu_alone_and_damage_is_ignored():
    assert fitted.save(fitted.with_constants(gpu(90), OTHER))
    assert OTHER.items() <= fitted.constants(fitted.loaded(gpu(90))).items()
    assert fitted.loaded(gpu(80)) == gpu(80)
    assert not fitted.loaded(replace(gpu(90), tile_costs=tuple(hopper.TILES.items()))).tile_costs
    for text in "[", '{"constants": {"mma_rate": "fast"}}', '{"constants": {"mma_rate": -1}}':
        (folder.path() / fitted.file(gpu(90))).write_text(text)
        assert fitted.constants(fitted.loaded(gpu(90))) == fitted.constants(gpu(90))


def test_it_says_that_it_needs_a_gpu():
    done = python("-m", "perf.fit", check=False, CUDA_VISIBLE_DEVICES="")
    assert done.stderr.strip().endswith("it needs a GPU to time, and TRITON_INTERPRET unset")
