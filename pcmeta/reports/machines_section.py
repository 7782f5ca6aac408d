"""The section of report.html that `pcmeta machines` writes, and that `pcmeta figures` preserves.

It lies between two HTML comments. The first holds a digest of the run's training progress.
"""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from pcmeta.reports.html_document import (
    read_page,
    render_element,
    render_image,
    render_page,
    render_table,
    write_page,
)
from pcmeta.storage.runs import Run

_SECTION_PATTERN = re.compile(r"<!-- machines (?P<digest>\w+) -->.*<!-- /machines -->", re.DOTALL)
_PLACEHOLDER = "<p><code>pcmeta machines</code> adds the agents' state machines here.</p>"


def write_machines_section(
    run: Run, paragraphs: Iterable[str], tables: dict[str, pd.DataFrame], figures: Iterable[Path]
) -> None:
    """Insert or replace the section in the run's report.html, which is created if necessary.

    Args:
        run: The run that is reported.
        paragraphs: The text at the start of the section.
        tables: The tables, by title.
        figures: The PNG files to embed.
    """
    elements = [
        render_element("h2", "State machines"),
        *(render_element("p", paragraph) for paragraph in paragraphs),
        *(render_element("h3", title) + render_table(table) for title, table in tables.items()),
        *map(render_image, figures),
    ]
    section = _add_section_markers(run, "\n".join(elements))
    page = read_page(run)
    if _SECTION_PATTERN.search(page):
        page = _SECTION_PATTERN.sub(lambda match: section, page)  # a string would be a template
    elif "</body>" in page:
        page = page.replace("</body>", f"{section}\n</body>")
    else:
        page = render_page(run, [section])
    write_page(run, page)


def read_current_section(run: Run) -> str:
    """Return the saved section, or a placeholder if `run` has trained or grown since then."""
    match = _SECTION_PATTERN.search(read_page(run))
    if match and match["digest"] == _compute_progress_digest(run):
        return match[0]
    return _add_section_markers(run, _PLACEHOLDER)


def _add_section_markers(run: Run, content: str) -> str:
    return f"<!-- machines {_compute_progress_digest(run)} -->\n{content}\n<!-- /machines -->"


def _compute_progress_digest(run: Run) -> str:
    progress = [
        (condition.task, condition.agent, run.get_saved_updates(condition))
        for condition in run.config.conditions
    ]
    return hashlib.sha256(repr((progress, run.config.seeds)).encode()).hexdigest()[:16]
