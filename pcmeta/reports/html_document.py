"""The file report.html, and its elements. All text is escaped, and all images are embedded."""

import base64
import html
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from pcmeta.storage.runs import Run
from pcmeta.utils.files import write_atomically

_REPORT_FILE = "report.html"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-size: 13px; display: block; overflow-x: auto }
th, td { padding: .2rem .6rem; border-bottom: 1px solid #ddd; text-align: left }
img { max-width: 100% }
summary { cursor: pointer; margin: .5rem 0 }
"""


def read_page(run: Run) -> str:
    """Return the content of the report of `run`, or an empty string if it has none."""
    path = run.path / _REPORT_FILE
    return path.read_text("utf-8", "replace") if path.is_file() else ""


def write_page(run: Run, page: str) -> None:
    """Replace the report of `run` with `page`."""
    with write_atomically(run.path / _REPORT_FILE) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")


def render_page(run: Run, elements: Iterable[str]) -> str:
    """Return an HTML document with the name of `run` as its heading, followed by `elements`."""
    head = f'<meta charset="utf-8"><title>pcmeta report</title><style>{_STYLE}</style>'
    heading = render_element("h1", f"pcmeta report: {run.path.resolve().name}")
    body = "\n".join([heading, *elements])
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'


def render_element(tag: str, text: str) -> str:
    """Return a `tag` element that contains `text`."""
    return f"<{tag}>{html.escape(text)}</{tag}>"


def render_table(table: pd.DataFrame) -> str:
    """Return `table` as HTML, with 3 significant digits."""
    return table.to_html(index=False, border=0, na_rep="–", float_format="{:.3g}".format)


def render_collapsed_table(title: str, table: pd.DataFrame) -> str:
    """Return a `details` element that shows `title`, and expands to `table`."""
    return f"<details>{render_element('summary', title)}{render_table(table)}</details>"


def render_image(path: Path) -> str:
    """Return the PNG file at `path` as an embedded image, under a heading with its name."""
    data, name = base64.b64encode(path.read_bytes()).decode(), html.escape(path.stem)
    return f'<h3>{name}</h3><img alt="{name}" src="data:image/png;base64,{data}">'
