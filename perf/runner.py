"""Runs suites, behind one progress bar."""

import importlib.util
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

import tritongemm
from perf import host, lengths, loss, measure, models, programs, providers, weights
from perf.processes import new_process
from perf.report import Report
from perf.suites import FIXED, Case, Suite
from tritongemm.runtime.settings import PRECISIONS

Jobs = dict[str, Callable[[], list[measure.Row]]]


def run(suites: dict[str, Suite], chosen: list[str], folder: Path) -> bool:
    """Measure, print and save. `chosen` names providers. False if any result was wrong."""
    report, skipped = Report(folder), list[str]()
    second = new_process()  # For `host`. It starts only if it is used.
    # `models` overrides in this process, and after that `host` could not time torch here.
    names = sorted(suites, key=lambda name: name == "models")
    work = {name: _jobs(name, suites[name], chosen, skipped, second) for name in names}
    texts, wrong = [], []
    total = sum(map(len, work.values()))
    with second, tritongemm.options(strict=True), tqdm(total=total, leave=False) as progress:
        for name, jobs in work.items():
            rows = _measure(name, suites[name], jobs, skipped, progress)
            if rows:
                texts.append(report.add(name, suites[name], rows))
            wrong += [row for row in rows if row.get("check") == "FAIL"]

    report.add_roofline()
    print(report.machine, *texts, "", sep="\n")
    if texts:
        print(report.glossary(), end="\n\n")
    for note in dict.fromkeys(skipped):
        print(f"Skipped {note}")
    for row in wrong:
        print(f"WRONG RESULT from {row['provider']} at {row['case']}, {row['dtype']}")
    if texts:
        print(f"Saved in {folder}")
    return not wrong


def _measure(
    name: str, suite: Suite, jobs: Jobs, skipped: list[str], progress: tqdm
) -> list[measure.Row]:
    rows = []
    with ExitStack() as stack:
        if suite.shuffles_first_calls:
            stack.enter_context(lengths.empty_store())
            progress.set_description(f"{name}, first calls")
            call = weights.first_call if name == "weights" else lengths.multiply
            lengths.first_calls(suite.cases(), call)
        for label, job in jobs.items():
            progress.set_description(f"{name} {label}")
            try:
                rows += job()
            except torch.OutOfMemoryError:
                skipped.append(f"{name} {label}: does not fit in memory")
            progress.update()
    return rows


def _jobs(name: str, suite: Suite, chosen: list[str], skipped: list[str], second: Executor) -> Jobs:
    if name == "programs":
        return programs.jobs(suite, skipped)
    if name == "models":
        if importlib.util.find_spec("transformers"):
            return models.BENCHMARKS
        skipped.append("models: transformers is not installed (the 'models' extra has it)")
        return {}
    cases = {f"{case.label} {case.number_format}": case for case in suite.cases()}
    if name == "loss":
        if not importlib.util.find_spec("liger_kernel"):
            skipped.append("Liger: liger-kernel is not installed")
        return {label: partial(loss.compare, suite, case) for label, case in cases.items()}
    if name == "weights":
        if not importlib.util.find_spec("humming"):
            skipped.append("Humming: humming-kernels is not installed")
        return {label: partial(weights.compare, suite, case) for label, case in cases.items()}
    if name in FIXED:
        return {label: partial(measure.layer, suite, case) for label, case in cases.items()}

    table = {"ladder": providers.LADDER, "transfers": providers.TRANSFERS}.get(name)
    if table:
        wanted = {*chosen, providers.BASELINE}
        table = {x: p for x, p in table.items() if not chosen or x.split(",")[0] in wanted}
    else:
        table = {x: p for x, p in providers.OPTIONAL.items() if x in chosen}
    usable = {}
    for label, provider in table.items():
        if reason := provider.why_skipped():
            skipped.append(f"{name if name == 'transfers' else label}: {reason}")
        else:
            usable[label] = provider
    if name == "transfers" and not any(provider.needs_gpu for provider in usable.values()):
        return {}
    if name == "host":
        return {x: partial(host.compare, suite, cases[x], list(usable), second) for x in cases}

    def compared(case: Case) -> dict[str, providers.Provider]:
        if name in ("ladder", "transfers"):
            return usable
        if name == "random":
            return providers.tuning_off() | usable
        precision = case.mode if case.mode in PRECISIONS else None
        pair = providers.pair(precision, torch.matmul if case.batch else torch.mm)
        return (providers.UNTUNED if name == "untuned" else pair) | usable

    return {x: partial(measure.products, suite, case, compared(case)) for x, case in cases.items()}
