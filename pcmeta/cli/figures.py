"""`pcmeta figures`: analyse a run or a grid, and write its figures and report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import tyro

from pcmeta.cli.parsing import TrustCode, parse_options
from pcmeta.cli.printing import open_progress_bar, print_dataframe, print_omissions

FigureName = Literal[2, 3, 4, 5, "controls", "training", "diagnostics"]


@dataclass(frozen=True)
class FiguresOptions:
    """Compare a run's agents with the Bayes agent; write the tables, figures and report.html."""

    run: tyro.conf.Positional[Path]
    """An output directory of pcmeta sweep."""
    fig: tuple[FigureName, ...] = get_args(FigureName)
    """The figures to draw. A number is the paper's figure; controls is Fig. 3 with every control;
    training is the dissimilarities over training; diagnostics is the losses. Only the results that
    they need are computed. With no value, all tables are written."""
    mapper: Literal["fast", "paper"] = "fast"
    """The probe (decoder) that is fitted from one agent's states to the other's. `paper` is the
    network and optimizer of the paper's appendix A.4, and takes several times as long."""
    trust_code: TrustCode = False


def run_command(args: Sequence[str]) -> None:
    """Run `pcmeta figures` with the command-line arguments `args`."""
    options = parse_options(FiguresOptions, args, "pcmeta figures")

    with open_progress_bar("loading the run") as update_progress:
        from pcmeta.reports.figures import make_figures
        from pcmeta.storage.grids import open_run_or_grid

        def report_progress(fraction: float) -> None:
            if fraction < 1:
                update_progress(fraction, "comparing states")
            else:
                update_progress(None, "writing the tables, figures and report")

        run = open_run_or_grid(options.run, trust_code=options.trust_code)
        results = make_figures(run, options.fig, report_progress, options.mapper)
    claims = results.tables["claims"]
    print_dataframe(claims.filter(["setting", "task", "claim", "preset", "verdict", "evidence"]))
    print_omissions(results.left_out)
    is_grid = "setting" in claims
    report_path = options.run / ("SETTING" if is_grid else "") / "report.html"
    print(f"The report is {report_path}; figures are in {options.run / 'figures'}")
