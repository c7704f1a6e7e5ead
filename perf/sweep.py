"""Check and time tritongemm against torch.mm, and plot the results."""

import argparse
import math
import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import torch

from perf import arguments
from perf.suites import CUSTOM, DEFAULT, FIXED, SUITES, Shape, Suite

DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}
MAX_INTERPRETED = 512**3


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def shape(text: str) -> Shape:
    match = re.fullmatch(r"\s*[xX×,]\s*".join([r"(\d+)"] * 3), text.strip(" ()"))
    if not match or not all(map(int, match.groups())):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not three positive sizes, such as 1024x512x2048 or 1024,512,2048"
        )
    return int(match[1]), int(match[2]), int(match[3])


def dtype(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    return next((full for full, short in DTYPES.items() if name == short), name)


def _parser() -> Parser:
    parser = Parser(prog="python -m perf.sweep", description=__doc__)
    add = parser.add_argument
    several: dict = {"action": "extend", "nargs": "+", "default": []}
    add("--suite", type=str.lower, choices=SUITES, help=f"default: {' '.join(DEFAULT)}", **several)
    add("--dtype", type=dtype, choices=DTYPES, help="or bf16 and so on", **several)
    add("--shape", type=shape, metavar="MxNxK", help="in place of a suite's shapes", **several)
    add("--provider", type=str.lower, help="max-autotune, or those of the ladder", **several)
    programs = SUITES["programs"]
    add("--model", type=str.lower, choices=programs.models, help="narrows programs", **several)
    add("--task", type=str.lower, choices=programs.tasks, help="narrows programs", **several)
    add("--out", type=arguments.path, help="where to save (default: a new one in results/)")
    add("--list", action="store_true", help="show the suites and providers, and stop")
    return parser


def _suites(args: argparse.Namespace, parser: Parser) -> dict[str, Suite]:
    for_ladder = set(args.provider) - {"max-autotune"}
    names = args.suite or (["ladder"] if for_ladder else ["custom"] if args.shape else DEFAULT)
    if for_ladder and not {"ladder", "transfers"} & set(names):
        parser.error(f"--provider {min(for_ladder)} applies only to --suite ladder and transfers")
    if (args.model or args.task) and "programs" not in names:
        parser.error("--model and --task apply only to --suite programs")
    for name in set(names) & set(FIXED):
        if args.shape or (args.dtype and tuple(args.dtype) != SUITES[name].dtypes):
            parser.error(f"--suite {name} has shapes of its own, and dtypes of its own")
    if "loss" in names and set(args.dtype) - set(SUITES["loss"].dtypes):
        parser.error("--suite loss takes only --dtype bfloat16")
    if "ladder" in names:
        names = [*names, "transfers"]
    if "transfers" in names and set(args.dtype) - set(SUITES["ladder"].dtypes):
        parser.error("--suite ladder takes only --dtype float32 and float16")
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
            models=tuple(args.model) or suite.models,
            tasks=tuple(args.task) or suite.tasks,
        )

    return {name: narrowed(SUITES.get(name, CUSTOM)) for name in names}


def _folder(args: argparse.Namespace, names: list[str], parser: Parser) -> Path:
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


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    suites = _suites(args, parser)
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    elif os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        parser.error("TRITON_INTERPRET is set; unset it, or also hide the GPU")
    # Triton reads that variable when it is imported.
    from perf import providers, runner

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
    return 0 if runner.run(suites, args.provider, _folder(args, list(suites), parser)) else 1


if __name__ == "__main__":
    sys.exit(main())
