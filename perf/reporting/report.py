"""Saves the results of a sweep in a folder, and words them for the terminal."""

import json
import platform
import textwrap
from pathlib import Path

import pandas as pd
import torch
import triton
from matplotlib.figure import Figure

from perf.measuring import ceilings
from perf.measuring.cases import Suite
from perf.measuring.device import ON_GPU
from perf.measuring.rows import BASELINE, OURS, Row
from perf.reporting import columns, page, tables
from perf.reporting.page import Section
from perf.reporting.plots import ladder, overview, pairs, roofline, style, transfers

LADDERS = ("ladder", "transfers")  # Their tables show every provider, and not ours alone.
TERMINAL_WIDTH = 100  # The glossary is wrapped to this. The tables are wider.
PHASES = [  # These notes explain the cases of `programs`.
    "empty caches, copied cache: a new process's first requests, with no cache or another's.",
    'background: the same with tuning="background".',
    "unseen lengths: its next requests, whose lengths are new to it.",
    "accelerate, first and next: the first request with empty caches, and the ten after it.",
    "steady, accelerate: a warm program, under override() or after accelerate().",
]


class Report:
    """Writes each suite as soon as it is measured, so that a later failure loses nothing."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.suites: dict[str, pd.DataFrame] = {}  # The rows of each suite so far.
        self.overview: list[Section] = []  # Empty until a suite has ratios to torch.
        self.sections: list[Section] = []
        self.shown: set[str] = set()  # The columns of all the tables.
        device = torch.cuda.get_device_name() if ON_GPU else style.NOT_A_GPU
        self.machine = f"{device}, torch {torch.__version__}, Triton {triton.__version__}"
        versions = {"torch": torch.__version__, "triton": triton.__version__}
        versions |= {"cuda": torch.version.cuda, "python": platform.python_version()}
        self.details = json.dumps({"device": device, **versions}, indent=2)

    def add(self, name: str, suite: Suite, measured: list[Row]) -> str:
        """Save a suite's CSV and plot, update the overview and the page, and return its text."""
        rows = pd.DataFrame(measured)
        rows = tables.with_speed_ups(rows) if name in LADDERS else rows
        rows = self.suites[name] = rows.assign(machine=self.machine)
        (self.folder / "machine.json").write_text(self.details)
        rows.to_csv(self.folder / f"{name}.csv", index=False)

        table, notes = _table_and_notes(name, rows)
        table = columns.formatted(table)
        self.shown |= set(table.columns)
        images = self._plot(name, suite, rows)
        self.sections.append(Section(name, suite.about, images=images, notes=notes, table=table))
        if groups := overview.groups(self.suites):
            image = self._save("overview", overview.TITLE, overview.plot(groups))
            self.overview = [Section("overview", overview.TITLE, images=[image])]
        self._write_page()
        return "\n".join(["", f"{name}: {suite.about}", table.to_string(index=False), *notes])

    def add_roofline(self) -> None:
        """Draw the plain 16-bit products of all the suites under the ceilings, if any ran."""
        products = [
            rows[rows["dtype"].isin(["bfloat16", "float16"])].assign(suite=name)
            for name, rows in self.suites.items()
            if name not in LADDERS and BASELINE in set(rows["provider"])
        ]
        if any(map(len, products)):
            about = "The 16-bit products against the ceilings"
            flops, bandwidth = ceilings.measure()
            rows = pd.concat(products, ignore_index=True)
            image = self._save("roofline", about, roofline.plot(rows, flops, bandwidth))
            self.sections.append(Section("roofline", about, images=[image]))
            self._write_page()

    def glossary(self) -> str:
        """Return the text that explains the columns of the terminal's tables."""
        meanings = columns.meanings(self.shown)
        indent = " " * (max(map(len, meanings)) + 2)
        lines = [
            textwrap.fill(name.ljust(len(indent)) + text, TERMINAL_WIDTH, subsequent_indent=indent)
            for name, text in meanings.items()
        ]
        return "\n".join(["What the columns mean", *lines])

    def _plot(self, name: str, suite: Suite, rows: pd.DataFrame) -> list[str]:
        plot = {"ladder": ladder.plot, "transfers": transfers.plot}.get(name, pairs.plot)
        images = [self._save(name, suite.about, plot(rows, suite.metric))]
        if name == "ladder":
            about = f"The ladder at each size, as ratios to {BASELINE}"
            images.append(self._save("ladder-sizes", about, ladder.plot_sizes(rows, suite.metric)))
        return images

    def _save(self, name: str, about: str, figure: Figure) -> str:
        """Save a figure in the folder, and return the file's name."""
        style.save(figure, title=about, machine=self.machine, file=self.folder / f"{name}.png")
        return f"{name}.png"

    def _write_page(self) -> None:
        about = "What they mean, in the tables and the CSV files"
        saved = {column for rows in self.suites.values() for column in rows.columns}
        glossary = Section("columns", about, terms=columns.meanings(self.shown | saved))
        text = page.render(self.machine, [*self.overview, glossary, *self.sections])
        (self.folder / "index.html").write_text(text, encoding="utf-8")


def _table_and_notes(name: str, rows: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    if name in LADDERS:
        table = rows.drop(columns="rel. error", errors="ignore")
        notes = tables.transfer_notes(rows) if name == "transfers" else []
        return table, [f"The baseline is {BASELINE}.", *notes]
    baseline, table = rows["provider"].iloc[0], tables.ours_beside_peers(rows)
    # A program's start and its steady state have no mean worth reading.
    notes = PHASES if name == "programs" else tables.ratio_notes(table, baseline)
    return table, [f"The rows are {OURS}'s, and the baseline is {baseline}.", *notes]
