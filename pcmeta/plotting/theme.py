"""The Matplotlib settings of all figures, and saving.

Figures are created without pyplot, so that the user's backend is not affected.
"""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from pcmeta.utils.files import write_atomically

FONT_SIZE, TITLE_SIZE = 8, 9  # points
POINTS_PER_INCH = 72

_RC_PARAMS = {
    "font.size": FONT_SIZE,
    "axes.titlesize": TITLE_SIZE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 150,
    "axes.formatter.useoffset": False,
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
}

# The decorator of each function that builds and saves a figure.
with_theme = mpl.rc_context(_RC_PARAMS)  # type: ignore[arg-type]


def save_figure(figure: Figure, stem: Path, metadata: dict[str, str] | None = None) -> None:
    """Write `figure` to `stem`.png and `stem`.pdf, with `metadata` in both."""
    # The layout is most of the cost of drawing, so compute it once and not in each `savefig`.
    if engine := figure.get_layout_engine():
        figure.set_dpi(mpl.rcParams["savefig.dpi"])
        engine.execute(figure)
    with mpl.rc_context({"figure.constrained_layout.use": False, "figure.autolayout": False}):
        figure.set_layout_engine(None)
        for suffix in (".png", ".pdf"):
            with write_atomically(stem.with_name(stem.name + suffix)) as temporary_path:
                figure.savefig(temporary_path, metadata=metadata)
