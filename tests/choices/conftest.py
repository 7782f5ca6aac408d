import functools

import pytest

from pcmeta import Run
from pcmeta.choices.trials.table import TrialTable
from tests.choices.helpers import TIGER_RUN_PATH


@pytest.fixture(scope="session")
def tiger_run():
    """The saved run on the tiger task, which loads each checkpoint only once."""
    run = Run(TIGER_RUN_PATH)
    run.agent = functools.cache(run.agent)
    return run


@pytest.fixture
def write_file(tmp_path):
    """A function that writes text to a temporary file, byte for byte, and returns its path."""

    def write_text(text, name="trials.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write_text


@pytest.fixture
def read_table(write_file):
    """A function that reads the text of a file as a `TrialTable`, given column names by role."""
    return lambda text, **columns: TrialTable.from_source(write_file(text), columns)
