"""Check and time tritongemm against torch.mm, and plot the results."""

import argparse
import math
import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

from perf import arguments
from perf.arguments import Parser
from perf.measuring.cases import Shape, Suite
from perf.measuring.rows import Row
from perf.suites.catalog import CUSTOM, DEFAULT, SUITES

MAX_INTERPRETED = 512**3  # M·N·K. A larger product takes the interpreter many minutes.
LAYOUTS = ("NN", "NT", "TN", "TT")  # As in `Case.layout`.


def shape(text: str) -> Shape:
    """Read M×N×K, with an x, a × or a comma between the sizes."""
    match = re.fullmatch(r"\s*[xX×,]\s*".join([r"(\d+)"] * 3), text.strip(" ()"))
    if not match or not all(map(int, match.groups())):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not three positive sizes, such as 1024x512x2048 or 1024,512,2048"
        )
    return int(match[1]), int(match[2]), int(match[3])


def _parser() -> Parser:
    parser = Parser(prog="python -m perf.sweep", description=__doc__)
    add = parser.add_argument
    several: dict = {"action": "extend", "nargs": "+", "default": []}
    add("--suite", type=str.lower, choices=SUITES, help=f"default: {' '.join(DEFAULT)}", **several)
    add(
        "--dtype",
        type=arguments.dtype,
        choices=arguments.DTYPES,
        help="or bf16 and so on",
        **several,
    )
    add("--shape", type=shape, metavar="MxNxK", help="in place of a suite's shapes", **several)
    add(
        "--layout",
        type=str.upper,
        choices=LAYOUTS,
        help="for --shape: NN is a @ b (default), NT is x @ w.T, TN is a.T @ b",
        **several,
    )
    add("--provider", type=str.lower, help="max-autotune, or those of the ladder", **several)
    programs = SUITES["programs"]
    add("--model", type=str.lower, choices=programs.models, help="narrows programs", **several)
    add("--task", type=str.lower, choices=programs.tasks, help="narrows programs", **several)
    add("--out", type=arguments.path, help="where to save (default: a new one in results/)")
    add("--list", action="store_true", help="show the suites and providers, and stop")
    return parser


def _suites(args: argparse.Namespace, parser: Parser) -> dict[str, Suite]:
    """Return the suites that the flags ask for, with only the cases that they ask for."""
    for_ladder = set(args.provider) - {"max-autotune"}
    names = args.suite or (["ladder"] if for_ladder else ["custom"] if args.shape else DEFAULT)
    if for_ladder and not {"ladder", "transfers"} & set(names):
        parser.error(f"--provider {min(for_ladder)} applies only to --suite ladder and transfers")
    if (args.model or args.task) and "programs" not in names:
        parser.error("--model and --task apply only to --suite programs")
    if args.layout and names != ["custom"]:
        parser.error("--layout needs --shape and no suite, since a suite has layouts of its own")
    if "ladder" in names:
        names = [*names, "transfers"]
    suites = {name: SUITES.get(name, CUSTOM) for name in names}
    for name, suite in suites.items():
        if suite.is_fixed and (args.shape or (args.dtype and tuple(args.dtype) != suite.dtypes)):
            parser.error(f"--suite {name} has shapes of its own, and dtypes of its own")
        if suite.allowed_dtypes and set(args.dtype) - set(suite.allowed_dtypes):
            parser.error(f"--suite {name} takes only --dtype {' and '.join(suite.allowed_dtypes)}")
    on_gpu = torch.cuda.is_available()
    for size in args.shape:
        if not on_gpu and math.prod(max(side, 16) for side in size) > MAX_INTERPRETED:
            parser.error(f"{'x'.join(map(str, size))} needs a GPU; the interpreter stops at 512³")

    def narrowed(suite: Suite) -> Suite:
        shapes = args.shape or (suite.shapes if on_gpu else suite.small)
        typed = suite.typed if on_gpu and not args.shape else []
        return replace(
            suite,
            shapes=shapes,
            typed=[x for x in typed if not args.dtype or x.dtype in args.dtype],
            dtypes=tuple(args.dtype) or suite.dtypes,
            layouts=tuple(dict.fromkeys(args.layout)) or suite.layouts,
            models=tuple(args.model) or suite.models,
            tasks=tuple(args.task) or suite.tasks,
        )

    return {name: narrowed(suite) for name, suite in suites.items()}


def _folder(args: argparse.Namespace, names: list[str], parser: Parser) -> Path:
    """Make the folder for the results, and refuse one in which a file would be overwritten."""
    folder = args.out or Path("results", time.strftime("%Y%m%d-%H%M%S"))
    files = [
        "index.html",
        "machine.json",
        "overview.png",
        "roofline.png",
        *(["ladder-sizes.png"] if "ladder" in names else []),
        *(f"{n}.{end}" for n in names for end in ("csv", "png")),
    ]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {folder}: {error.strerror}")
    for file in files:
        if (folder / file).exists():
            parser.error(f"{folder / file} exists and would be overwritten; choose another --out")
    return folder


def _sweep(suites: dict[str, Suite], chosen: list[str], folder: Path) -> bool:
    """Measure the suites, save and print their results, and say whether all of them were right."""
    from perf.measuring import runner
    from perf.reporting.report import Report

    report, run = Report(folder), runner.Run(chosen)
    texts: list[str] = []
    wrong: list[Row] = []

    def save(name: str, rows: list[Row]) -> None:
        texts.append(report.add(name, suites[name], rows))
        wrong.extend(row for row in rows if row.get("check") == "FAIL")

    runner.measure(suites, run, save)
    report.add_roofline()
    print(report.machine, *texts, "", sep="\n")
    if texts:
        print(report.glossary(), end="\n\n")
    for note in run.skipped:
        print(f"Skipped {note}")
    for row in wrong:
        print(f"WRONG RESULT from {row['provider']} at {row['case']}, {row['dtype']}")
    if texts:
        print(f"Saved in {folder}")
    return not wrong


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    suites = _suites(args, parser)
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    elif os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        parser.error("TRITON_INTERPRET is set; unset it, or also hide the GPU")
    # Triton reads that variable when it is imported, so whatever imports Triton waits until here.
    from perf.suites import providers

    if args.list:
        for name, suite in SUITES.items():
            print(f"{name:10} {suite.about}{' (default)' * (name in DEFAULT)}")
        print(f"\nProviders for the ladder: {', '.join(providers.LADDER)}")
        print(f"For the other plain products: {', '.join(providers.OPTIONAL)}")
        return 0
    known = providers.LADDER | providers.OPTIONAL
    for name in args.provider:
        if name not in known:
            parser.error(f"unknown provider {name!r} (choose from {', '.join(known)})")
    return 0 if _sweep(suites, args.provider, _folder(args, list(suites), parser)) else 1


if __name__ == "__main__":
    sys.exit(main())
