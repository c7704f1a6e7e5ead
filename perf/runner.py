"""Runs suites, behind one progress bar."""

import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

import tritongemm
from perf import measure, models, providers
from perf.report import Report
from perf.suites import Suite

Jobs = dict[str, Callable[[], list[measure.Row]]]


def run(suites: dict[str, Suite], chosen: list[str], folder: Path) -> bool:
    """Measure, print and save. `chosen` narrows the ladder. False if any result was wrong."""
    report, skipped = Report(folder), list[str]()
    work = {name: _jobs(name, suite, chosen, skipped) for name, suite in suites.items()}
    texts, wrong = [], []
    total = sum(map(len, work.values()))
    with tritongemm.options(strict=True), tqdm(total=total, leave=False) as progress:
        for name, jobs in work.items():
            rows = []
            for label, job in jobs.items():
                progress.set_description(f"{name} {label}")
                try:
                    rows += job()
                except torch.OutOfMemoryError:
                    skipped.append(f"{name} {label}: does not fit in memory")
                progress.update()
            if rows:
                texts.append(report.add(name, suites[name], rows))
            wrong += [row for row in rows if row.get("check") == "FAIL"]

    print(report.machine, *texts, "", sep="\n")
    for note in dict.fromkeys(skipped):
        print(f"Skipped {note}")
    for row in wrong:
        print(f"WRONG RESULT from {row['provider']} at {row['case']}, {row['dtype']}")
    if texts:
        print(f"Saved in {folder}")
    return not wrong


def _jobs(name: str, suite: Suite, chosen: list[str], skipped: list[str]) -> Jobs:
    if name == "models":
        if importlib.util.find_spec("transformers"):
            return models.BENCHMARKS
        skipped.append("models: transformers is not installed (the 'models' extra has it)")
        return {}
    table = {"ladder": providers.LADDER, "transfers": providers.TRANSFERS}.get(name, {})
    usable = {}
    for label, provider in table.items():
        base = label.split(",")[0]
        if chosen and base not in (*chosen, providers.BASELINE):
            continue
        if reason := provider.why_skipped():
            skipped.append(f"{base if name == 'ladder' else name}: {reason}")
        else:
            usable[label] = provider
    if name == "transfers" and not any(provider.needs_gpu for provider in usable.values()):
        return {}
    return {
        f"{case.label} {case.number_format}": partial(
            measure.products,
            suite,
            case,
            usable or providers.pair(case.precision, bool(case.batch)),
        )
        for case in suite.cases()
    }
