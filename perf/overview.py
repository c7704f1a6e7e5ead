"""Draw all the suites, or only the headlines, from saved results. It needs no GPU."""

import sys
from functools import partial
from pathlib import Path

import pandas as pd

from perf import arguments
from perf.arguments import Parser
from perf.reporting import saved
from perf.reporting.plots import headlines, overview, style
from perf.reporting.saved import BadInput


def main(argv: list[str] | None = None) -> int:
    parser = Parser(prog="python -m perf.overview", description=__doc__)
    add = partial(parser.add_argument, type=arguments.path)
    add("results", nargs="+", help="folders that the sweep wrote, or CSV files in them")
    add("--out", default="overview.png", help="a new PNG file (default: overview.png)")
    parser.add_argument("--headlines", action="store_true", help="draw only the README's lines")
    args = parser.parse_args(argv)
    try:
        draw(args.results, args.out, only_headlines=args.headlines)
    except BadInput as error:
        parser.error(str(error))
    except OSError as error:
        parser.error(f"{error.filename or args.out}: {error.strerror}")
    return 0


def draw(results: list[Path], out: Path, *, only_headlines: bool) -> None:
    if out.suffix.lower() != ".png":
        raise BadInput(f"--out {out} must be a .png file")
    if out.exists():
        raise BadInput(f"{out} exists and would be overwritten; choose another --out")
    files = [file for path in results for file in _files(path)]
    tables = [saved.read(file).assign(suite=file.stem.lower(), file=str(file)) for file in files]
    rows = pd.concat(tables, ignore_index=True)
    machine = _only_machine(rows)
    picture = headlines if only_headlines else overview
    _refuse_repeats(rows[rows["suite"].isin(picture.DRAWN)])
    groups = picture.groups({str(name): x for name, x in rows.groupby("suite")})
    if not groups:
        raise BadInput(f"no ratios to torch for this picture in {', '.join(map(str, files))}")
    out.parent.mkdir(parents=True, exist_ok=True)
    style.save(picture.plot(groups), title=picture.TITLE, machine=machine, file=out)
    print(machine, ", ".join(dict.fromkeys(x.section for x in groups)), f"Saved in {out}", sep="\n")
    if only_headlines:
        for headline in headlines.missing(groups):
            print(f"Left out “{headline.name}”: no results for it from --suite {headline.suite}")


def _files(path: Path) -> list[Path]:
    """A suite's file is named after it. Any other in a folder is the user's own."""
    if not path.exists():
        raise BadInput(f"{path} does not exist")
    names = {f"{suite}.csv" for suite in (*overview.DRAWN, *overview.LEFT_OUT)}
    found = path.iterdir() if path.is_dir() else [path]
    files = sorted(x for x in found if x.name.lower() in names)
    if not files:
        raise BadInput(f"found no CSV file of a suite, such as square.csv, at {path}")
    return files


def _only_machine(rows: pd.DataFrame) -> str:
    machines = rows.drop_duplicates("machine")
    if len(machines) > 1:
        sources = [f"{row['file']} ({row['machine']})" for row in machines.to_dict("records")]
        raise BadInput(f"the results are from different machines: {' and '.join(sources)}")
    return machines["machine"].iloc[0]


def _refuse_repeats(rows: pd.DataFrame) -> None:
    """A suite may come in pieces, as `programs` does with --model, but no case may come twice."""
    for _, same in rows.groupby(["suite", "case", "dtype", "provider"]):
        if len(same) > 1:
            first = same.iloc[0]
            raise BadInput(
                f"the suite {first['suite']} is given twice: "
                f"{' and '.join(same['file'].iloc[:2])} both hold {first['case']}, {first['dtype']}"
            )


if __name__ == "__main__":
    sys.exit(main())
