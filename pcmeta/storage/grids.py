"""The directory of a hyperparameter grid, which has one run for each combination of settings."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from pcmeta.config.agents import AgentSpec
from pcmeta.errors import PcmetaError
from pcmeta.storage.manifests import GRID_MANIFEST, read_grid_points
from pcmeta.storage.runs import Run
from pcmeta.tasks import Task


class Grid:
    """A grid's directory, finished or not. Opening one changes nothing in it.

    Args:
        path: The directory.
        tasks: As for `Run`.
        agents: As for `Run`.
        trust_code: As for `Run`.

    Attributes:
        path: The directory.
        points: The settings of each combination, by its label.
        runs: The run of each combination, by its label.
    """

    def __init__(
        self,
        path: str | Path,
        tasks: Sequence[Task] = (),
        agents: Sequence[AgentSpec] = (),
        *,
        trust_code: bool = False,
    ) -> None:
        self.path = Path(path)
        self.points = read_grid_points(self.path / GRID_MANIFEST)
        self.runs = {
            label: Run(self.path / label, tasks, agents, trust_code=trust_code)
            for label in self.points
        }

    def curves(self) -> pd.DataFrame:
        """Return `Run.curves` of all runs, joined by `table`."""
        return self.table(Run.curves)

    def summary(self) -> pd.DataFrame:
        """Return `Run.summary` of all runs, joined by `table`."""
        return self.table(Run.summary)

    def table(self, of_run: Callable[[Run], pd.DataFrame]) -> pd.DataFrame:
        """Concatenate a table of each run.

        Args:
            of_run: The function that computes a run's table.

        Returns:
            The tables' rows, after the column `setting` with the run's label and a column for each
            setting that varies.
        """
        rows = [{"setting": label} | point for label, point in self.points.items()]
        tables = [of_run(run).assign(setting=label) for label, run in self.runs.items()]
        return pd.DataFrame(rows).merge(pd.concat(tables), on="setting")


def open_run_or_grid(run: object, trust_code: bool = False) -> Run | Grid:
    """Return `run` if it is a `Run` or a `Grid`, and otherwise open that path with `trust_code`."""
    if isinstance(run, Run | Grid):
        return run
    if not isinstance(run, str | os.PathLike):
        raise PcmetaError(
            f"run must be a Run, a Grid or the path of either, got {type(run).__name__}"
        )
    path = Path(run)
    directory_type = Grid if (path / GRID_MANIFEST).exists() else Run
    return directory_type(path, trust_code=trust_code)
