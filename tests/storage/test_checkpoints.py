"""Which directories a save deletes, and how a failure to load is reported."""

import errno
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from support import read_files

from pcmeta import PcmetaError
from pcmeta.storage.checkpoints import CheckpointStore
from pcmeta.storage.named_trees import flatten_by_path, unflatten_like
from pcmeta.storage.orbax_io import save_tree

DATA_DIRECTORY = Path(__file__).parents[1] / "data"

# When one read fails, Orbax abandons the others, which may finish during a later test.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(params=[("run-v1", 100), ("run-v4", 60)], ids=["ocdbt", "zarr"])
def store(request, tmp_path):
    """A copy of the first and the latest checkpoint of a saved run."""
    run_name, updates = request.param
    (directory,) = (DATA_DIRECTORY / run_name).glob("checkpoints/*/rl2")
    store = CheckpointStore(shutil.copytree(directory, tmp_path / "rl2"))
    assert store.get_latest_updates() == updates
    return store


def make_restore_raise(monkeypatch, error):
    def raise_error(*args, **kwargs):
        raise error

    monkeypatch.setattr(ocp.Checkpointer, "restore", raise_error)


def test_save_deletes_only_what_orbax_wrote(store):
    directory, previous = store.path, store.get_latest_updates()
    checkpoint = store.load(previous)
    for name in ("6.bak", f"{previous}-copy", "20270108", "7", "007"):
        shutil.copytree(directory / str(previous), directory / name)
    for name in ("2024/notes.txt", "3/notes.txt", "1st-try.txt", "999", f"{previous}/notes.txt"):
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text("user content")
    (directory / "5-link").symlink_to("6.bak")
    if "successful to" not in (directory / "0" / "commit_success.txt").read_text():
        for name in ("20270108", "7"):  # this fixture's commit files lack Orbax's path
            (directory / name / "commit_success.txt").write_text(f"to /runs/rl2/{previous}")
    expected = {
        path: content
        for path, content in read_files(directory).items()
        if path.parts[0] != str(previous) or path.name == "notes.txt"
    }
    shutil.copytree(directory / "0", directory / "150.orbax-checkpoint-tmp")

    store.save(checkpoint._replace(updates=200), seed_count=1)

    assert CheckpointStore(directory).get_latest_updates() == 200
    remaining = read_files(directory)
    assert {path: remaining[path] for path in remaining if path.parts[0] != "200"} == expected


@pytest.mark.parametrize("content", [None, b"", b"{}", b"\xff\xfe"], ids=repr)
@pytest.mark.parametrize("is_metadata", [True, False])
def test_missing_or_corrupt_file_is_reported_as_damage(store, is_metadata, content):
    directory = store.path / str(store.get_latest_updates())
    array_files = [*directory.glob("d/*"), *directory.glob("curve.returns/0.0")]
    for path in [directory / "_METADATA"] if is_metadata else array_files:
        if content is None:
            path.unlink()
        else:
            path.write_bytes(content)
    for load in (store.load_cached, store.load_evaluations):
        with pytest.raises(PcmetaError, match="is missing or damaged"):
            load()


@pytest.mark.parametrize(
    ("error", "expected_type", "expected_message"),
    [
        (PermissionError(errno.EACCES, ""), PcmetaError, "cannot read .*: Permission denied$"),
        (
            ValueError("PERMISSION_DENIED: Failed to open: Permission denied [os_error_code='13']"),
            PcmetaError,
            "cannot read .*: Permission denied$",
        ),
        (
            ValueError("FAILED_PRECONDITION: Too many open files [os_error_code='24']"),
            PcmetaError,
            "cannot read .*: Too many open files$",
        ),
        (MemoryError("8 GB"), MemoryError, "^8 GB$"),
        (ValueError("a bug"), ValueError, "^a bug$"),
        (KeyError("a bug"), KeyError, "a bug"),
    ],
)
def test_other_exception_is_not_reported_as_damage(
    store, monkeypatch, error, expected_type, expected_message
):
    make_restore_raise(monkeypatch, error)
    with pytest.raises(expected_type, match=expected_message):
        store.load_cached()


def test_unreadable_file_is_found_whatever_the_message_of_the_failure(store, monkeypatch):
    read_bytes = Path.read_bytes

    def read_unless_array(path):
        if path.parent.name in ("d", "curve.returns"):
            raise OSError(errno.EIO, "")
        return read_bytes(path)

    make_restore_raise(monkeypatch, ValueError("an unknown message"))
    monkeypatch.setattr(Path, "read_bytes", read_unless_array)
    with pytest.raises(PcmetaError, match=r"cannot read .*: Input/output error$"):
        store.load_cached()


def test_checkpoint_of_a_later_format_is_rejected(tmp_path):
    save_tree(tmp_path / "0", {"format_version": 99, "updates": 0, "curve": {"sem": np.ones(1)}})
    with pytest.raises(PcmetaError, match="format version 99"):
        CheckpointStore(tmp_path).load(0)


def test_arrays_are_restored_by_path_and_not_by_position():
    arrays = flatten_by_path({"mean": np.zeros(2), "square": np.ones(2), "empty": np.ones(0)})
    reordered = dict(reversed(arrays.items()))
    assert unflatten_like({"square": np.empty(2), "mean": np.empty(2)}, reordered)["square"].all()
    for sizes, expected_message in [
        ({"mean": 2, "variance": 2}, "'variance' is missing"),
        ({"mean": 2}, "'square' is unexpected"),
        ({"mean": 2, "square": 3}, r"'square' has shape \(2,\); expected \(3,\)"),
    ]:
        with pytest.raises(PcmetaError, match=expected_message):
            unflatten_like({name: np.empty(size) for name, size in sizes.items()}, arrays)
