"""Opening a run, and matching a task against its trained tasks."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from pcmeta import Grid, PcmetaError, Run
from pcmeta.storage.grids import open_run_or_grid
from pcmeta.storage.runs import open_run
from pcmeta.storage.task_matching import find_compatible_tasks

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


def test_open_run_accepts_a_path_or_a_run():
    run = open_run(str(DATA_DIRECTORY / "run-v1"))
    assert run.path == DATA_DIRECTORY / "run-v1"
    assert open_run(run) is run
    with pytest.raises(PcmetaError, match=r"run must be a Run or the path .* got list"):
        open_run([run])


def test_open_run_or_grid_detects_the_kind_of_directory():
    assert isinstance(open_run_or_grid(DATA_DIRECTORY / "run-v1"), Run)
    grid = open_run_or_grid(DATA_DIRECTORY / "grid-v2")
    assert isinstance(grid, Grid) and open_run_or_grid(grid) is grid
    with pytest.raises(PcmetaError, match=r"run must be a Run, a Grid or .* got NoneType"):
        open_run_or_grid(None)


class FakeRun(Run):
    """A run whose task FAMILY-SPACES has that family and those spaces."""

    def __init__(self, names):
        conditions = [SimpleNamespace(task=name, family=self.task(name).family) for name in names]
        self.config = SimpleNamespace(tasks=names, conditions=conditions)

    def task(self, name):
        family, spaces = name.split("-")
        return SimpleNamespace(family=family, spaces=spaces)


@pytest.mark.parametrize(
    ("task_name", "options", "expected"),
    [
        ("a-1", {}, ["a-1"]),
        ("c-1", {}, ["a-1", "b-1"]),
        ("b-2", {}, ["a-2"]),
        ("b-2", {"same_family_only": True}, []),
        ("a-1", {"names": ["a-2", "b-1"]}, ["b-1"]),
        ("a-3", {}, []),
    ],
)
def test_compatible_tasks_have_the_same_spaces_and_prefer_the_family(task_name, options, expected):
    run = FakeRun(["a-1", "a-2", "b-1"])
    assert find_compatible_tasks(run, run.task(task_name), **options) == expected
