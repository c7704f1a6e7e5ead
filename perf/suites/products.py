"""The suites of plain products. They differ in their shapes, and in who is compared."""

from collections.abc import Callable, Mapping
from functools import partial

import torch

import tritongemm
from perf.measuring import products
from perf.measuring.cases import Case, Suite
from perf.measuring.inputs import input_sets
from perf.measuring.products import Provider
from perf.measuring.rows import BASELINE, Row
from perf.measuring.runner import Jobs, Run, for_each_case
from perf.suites import operands, providers
from tritongemm.runtime.settings import PRECISIONS

Providers = dict[str, Provider]


def jobs(suite: Suite, run: Run) -> Jobs:
    """Compare our product with torch's."""
    peers = optional_peers(run)

    def compared(case: Case) -> Providers:
        precision = case.mode if case.mode in PRECISIONS else None
        return providers.pair(precision, torch.matmul if case.batch else torch.mm) | peers

    return _jobs(suite, compared)


def random_jobs(suite: Suite, run: Run) -> Jobs:
    """Compare our product, with tuning off, with torch's."""
    compared = providers.TUNING_OFF | optional_peers(run)
    return _jobs(suite, lambda _: compared)


def untuned_jobs(suite: Suite, run: Run) -> Jobs:
    """Compare our product with tuning off and with tuning on."""
    compared = providers.UNTUNED | optional_peers(run)
    return _jobs(suite, lambda _: compared)


def ladder_jobs(suite: Suite, run: Run) -> Jobs:
    """Compare the CUDA C rungs, the CPU's loops and the libraries."""
    compared = _usable(_narrowed(providers.LADDER, run), run)
    return _jobs(suite, lambda _: compared)


def transfer_jobs(suite: Suite, run: Run) -> Jobs:
    """Compare products from host memory to host memory. Without a GPU there is nothing to do."""
    compared = _usable(_narrowed(providers.TRANSFERS, run), run, noted_as="transfers")
    if not any(provider.needs_gpu for provider in compared.values()):
        return {}
    return _jobs(suite, lambda _: compared)


def first_call(case: Case) -> None:
    """Run our product once on a case, so that it is tuned."""
    tritongemm.matmul(*operands.draw(case))


def optional_peers(run: Run) -> Providers:
    """Return the peers that run only when --provider names them."""
    return _usable({name: x for name, x in providers.OPTIONAL.items() if name in run.chosen}, run)


def _jobs(suite: Suite, compared: Callable[[Case], Providers]) -> Jobs:
    def compare(case: Case) -> list[Row]:
        sets = input_sets(partial(operands.draw, case))
        return products.compare(suite, case, compared(case), sets)

    return for_each_case(suite, compare)


def _narrowed(table: Providers, run: Run) -> Providers:
    """Keep the baseline and the providers that --provider named, or all if it named none."""
    wanted = {*run.chosen, BASELINE}
    return {name: x for name, x in table.items() if not run.chosen or name.split(",")[0] in wanted}


def _usable(table: Mapping[str, Provider], run: Run, noted_as: str | None = None) -> Providers:
    """Keep the providers that can run on this machine, and note why the others cannot."""
    usable = {}
    for name, provider in table.items():
        if reason := provider.why_skipped():
            run.skip(noted_as or name, reason)
        else:
            usable[name] = provider
    return usable
