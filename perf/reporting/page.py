"""The HTML report. Every text is escaped here, and nowhere else."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

import pandas as pd

from perf.reporting.plots.style import NOT_A_GPU, RED

# The images are drawn to be read at 850 pixels. A long table scrolls under its column names.
CSS = f"""
body {{ font: 14px/1.45 sans-serif; margin: 2em; color: #222; background: white }}
h1 {{ font-size: 1.4em }}
h2 {{ font-size: 1.2em; margin-top: 2.5em; border-top: 1px solid #ccc; padding-top: 1em }}
.warning {{ color: {RED} }}
nav, dl, ul {{ max-width: 850px }}
nav a {{ margin-right: 0.7em }}
img {{ display: block; width: 850px; max-width: 100%; margin: 1.5em 0 }}
dl {{ display: grid; grid-template-columns: max-content auto; gap: 0.3em 1.5em }}
dt {{ font-weight: bold }}
dd {{ margin: 0 }}
.table {{ overflow: auto; max-height: 80vh }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums }}
td, th {{ padding: 2px 10px; text-align: right; white-space: nowrap }}
td:first-child, th:first-child, td:last-child, th:last-child {{ text-align: left }}
th {{ position: sticky; top: 0; background: #dde3ea }}
tr:nth-child(even) {{ background: #f3f5f7 }}
"""


class Section(NamedTuple):
    """A part of the page, under one heading."""

    name: str
    about: str
    images: Sequence[str] = ()  # Names of files beside the page.
    notes: Sequence[str] = ()
    table: pd.DataFrame | None = None
    terms: Mapping[str, str] | None = None  # A glossary, from each term to its meaning.


def render(machine: str, sections: Sequence[Section]) -> str:
    links = " ".join(f'<a href="#{escape(x.name)}">{escape(x.name)}</a>' for x in sections)
    warning = ' class="warning"' * (NOT_A_GPU in machine)
    head = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>tritongemm sweep</title><style>{CSS}</style>",
        f"<h1{warning}>{escape(machine)}</h1><nav>{links}</nav>",
    ]
    return "\n".join([*head, *map(_section, sections)])


def _section(section: Section) -> str:
    name = escape(section.name)
    parts = [f'<h2 id="{name}">{name}: {escape(section.about)}</h2>']
    for image in map(escape, section.images):
        parts.append(f'<a href="{image}"><img src="{image}" alt="Plot of {name}"></a>')
    if section.notes:
        parts += ["<ul>", *(f"<li>{escape(note)}</li>" for note in section.notes), "</ul>"]
    if section.table is not None:
        parts.append(f'<div class="table">{section.table.to_html(index=False, border=0)}</div>')
    if section.terms:
        terms = [f"<dt>{escape(x)}</dt><dd>{escape(y)}</dd>" for x, y in section.terms.items()]
        parts += ["<dl>", *terms, "</dl>"]
    return "\n".join(parts)
