"""`pcmeta machines`: extract finite-state controllers from a run's agents."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from pcmeta.cli.parsing import TrustCode, parse_options
from pcmeta.cli.printing import open_progress_bar, print_dataframe, print_omissions
from pcmeta.config.controllers import (
    DEFAULT_MAX_NODES,
    DEFAULT_TOLERANCE,
    validate_controller_limits,
)


@dataclass(frozen=True)
class MachinesOptions:
    """Extract finite-state controllers from a run's agents; compare them with the Bayes agent's."""

    run: tyro.conf.Positional[Path]
    """An output directory of pcmeta sweep."""
    max_nodes: int = DEFAULT_MAX_NODES
    """The maximum number of nodes of a controller, up to 128."""
    tolerance: float = DEFAULT_TOLERANCE
    """The fraction of episodes that a smaller controller may fail to reproduce."""
    trust_code: TrustCode = False


def run_command(args: Sequence[str]) -> None:
    """Run `pcmeta machines` with the command-line arguments `args`."""
    options = parse_options(MachinesOptions, args, "pcmeta machines")
    limits = validate_controller_limits(options.max_nodes, options.tolerance)

    with open_progress_bar("loading the run") as update_progress:
        from pcmeta.controllers.tables import format_summary_tables
        from pcmeta.reports.machines import make_machines
        from pcmeta.storage.runs import Run

        run = Run(options.run, trust_code=options.trust_code)
        update_progress(0, "extracting controllers")
        results = make_machines(
            run,
            limits.max_nodes,
            limits.tolerance,
            on_progress=lambda fraction: update_progress(fraction, "extracting controllers"),
        )
    for title, table in format_summary_tables(results.tables).items():
        print(f"{title}:")
        print_dataframe(table)
    print("Medians over seeds.")
    print_omissions(results.left_out)
    table_path, report_path = options.run / "machines.csv", options.run / "report.html"
    print(f"The rows are in {table_path}, and the drawings in {report_path}")
