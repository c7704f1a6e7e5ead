"""What the figures say, and that it can be read."""

import itertools
import math

import pandas as pd
import pytest
import triton.testing

from perf.measuring.cases import Case
from perf.reporting.plots import ladder, pairs, roofline, transfers
from perf.suites import providers
from perf.suites.catalog import SUITES
from tests.perf.results import EXPONENT, texts, timed, with_ratios

FLOPS, BANDWIDTH = 800e12, 3e12


def at_speeds(size, speeds, dtype="float32"):
    """Rows of the ladder, from each provider's TFLOP/s."""
    seconds = {name: 2 * size**3 / speed / 1e12 for name, speed in speeds.items()}
    return timed(Case((size,) * 3, dtype=dtype), seconds, suite="ladder")


def near_the_roof(*suites):
    """The real 16-bit cases of these suites."""
    rows = []
    for suite in suites:
        for index, case in enumerate(SUITES[suite].cases()):
            (sized,) = timed(case, {"torch.mm": 1})
            seconds = max(sized["FLOP"] / FLOPS, sized["bytes"] / BANDWIDTH) + 3e-6
            times = {"torch.mm": seconds * 1.2, "tritongemm": seconds * (1.1 + index % 5 / 30)}
            rows += [row | {"suite": suite} for row in timed(case, times)]
    return pd.DataFrame(rows).query("dtype in ('bfloat16', 'float16')")


def test_a_rung_gains_over_the_rung_before_and_another_tile_over_its_rung():
    speeds = {"shared_16": 9, "unrolled": 15, "cpu": 1, "naive": 5, "shared": 10, "torch.mm": 50}
    assert ladder.gains(pd.Series(speeds)) == {"shared": 2, "unrolled": 1.5, "shared_16": 0.9}


def test_a_new_rung_gets_its_bar_in_order_and_apart_from_the_rest(monkeypatch):
    for table in providers.RUNG_PROVIDERS, providers.LADDER:
        monkeypatch.setitem(table, "newest", providers.RUNG_PROVIDERS["naive"])
    rows = at_speeds(4096, {"cpu": math.nan, "naive": 5, "torch.mm": 50})
    rows += at_speeds(512, {"cpu": 0.002, "naive": 4, "torch.mm": 20})
    rows += at_speeds(4096, {"naive": 4, "torch.mm": 750, "newest": 600}, dtype="float16")
    figure = ladder.plot(pd.DataFrame(rows), "GFLOP/s")
    single, half = figure.axes
    lines = [label.get_text() for label in single.get_yticklabels()]
    assert lines == ["Rungs", "naive", "newest", "Libraries", "torch.mm", "On the CPU", "cpu"]
    bars = {lines[round(bar.get_center()[1])]: bar.get_width() for bar in half.patches}
    assert bars == pytest.approx({"naive": 4, "newest": 600, "torch.mm": 750})
    assert {"float32, 4096³", "TFLOP/s", "150×", "0.00200 at 512³"} <= set(texts(figure))


def test_the_grid_of_sizes_is_in_ratios_to_torch():
    rows = at_speeds(4096, {"naive": 5, "torch.mm": 50}) + at_speeds(
        64, {"naive": 3, "torch.mm": 2}
    )
    (axes,) = ladder.plot_sizes(pd.DataFrame(rows), "GFLOP/s").axes
    assert [text.get_text() for text in axes.texts] == ["1.50", "0.10", "1.00", "1.00"]


def test_transfers_draws_the_best_rung_and_what_streams_gain():
    one, four = "naive, 1 stream", "naive, 4 streams"
    rows = at_speeds(64, {"cpu": 0.002, one: 0.004, four: 0.001, "torch.mm": 0.01})
    rows += at_speeds(4096, {"cpu": math.nan, one: 4, four: 5, "torch.mm": 6})
    figure = transfers.plot(pd.DataFrame(rows), "GFLOP/s")
    assert list(figure.axes[0].lines[0].get_ydata()) == pytest.approx([4, 5000])
    assert "1.25×\n1 stream" in texts(figure)
    assert not [text for text in texts(figure) if EXPONENT.search(text)]


@pytest.mark.parametrize(
    ("suites", "least"),
    [(("square", "train", "decode"), 20), (("square", "train", "decode", "thin", "random"), 30)],
)
def test_the_rooflines_labels_cover_neither_each_other_nor_a_point(suites, least):
    figure = roofline.plot(near_the_roof(*suites), FLOPS, BANDWIDTH)
    assert not [text for text in texts(figure) if EXPONENT.search(text)]
    (axes,) = figure.axes
    boxes = [label.get_window_extent() for label in axes.texts]
    assert len(boxes) >= least
    assert "256³ +1" in [label.get_text() for label in axes.texts]  # In both dtypes.
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    for points in axes.collections:
        pixels = axes.transData.transform(points.get_offsets())
        assert not any(box.count_contains(pixels) for box in boxes)


def test_extreme_ratios_and_rates_have_no_exponent():
    figure = pairs.plot(pd.DataFrame(with_ratios(1900, 0.000053, math.nan)), "TFLOP/s")
    written, ticks = texts(figure), figure.axes[1].get_xticklabels()
    assert "1" in [tick.get_text() for tick in ticks]
    boxes = [tick.get_window_extent() for tick in ticks]
    assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))
    assert {"1,900", "0.000053", "not timed"} <= set(written)
    assert not [text for text in written if EXPONENT.search(text)]


def test_each_of_four_peers_has_its_own_colour():
    rows = timed(Case((8, 8, 8)), dict.fromkeys(["a", "b", "c", "d", "tritongemm"], 1))
    bars = pairs.plot(pd.DataFrame(rows), "TFLOP/s").axes[0].patches
    assert len({bar.get_facecolor() for bar in bars}) == 5


def test_throughput_passes_through_perf_report(monkeypatch):
    def doubling(benchmark, real=triton.testing.perf_report):
        return lambda function: real(benchmark)(lambda **point: 2 * function(**point))

    monkeypatch.setattr(triton.testing, "perf_report", doubling)
    rows = pd.DataFrame(with_ratios(3))
    bars = pairs.plot(rows, "TFLOP/s").axes[0].patches
    assert [bar.get_width() for bar in bars] == list(2 * rows["TFLOP/s"])
