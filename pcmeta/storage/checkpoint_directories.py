"""List and delete the directories that Orbax wrote, without touching a user's files among them."""

import contextlib
import re
import shutil
from pathlib import Path

_UPDATE_COUNT_PATTERN = "0|[1-9][0-9]*"
# Orbax writes under this suffix and then renames, so a plain number is a complete checkpoint.
_TEMPORARY_SUFFIX = ".orbax-checkpoint-tmp"
_COMMIT_FILE = "commit_success.txt"
_METADATA_FILES = {"_CHECKPOINT_METADATA", "_METADATA", _COMMIT_FILE}
_STORAGE_ENTRY_PATTERN = re.compile(
    r"_sharding|array_metadatas|d|manifest\.ocdbt|ocdbt\.process_\d+"
)


def list_checkpoints(directory: Path) -> list[int]:
    """Return the update counts of the checkpoints in `directory`, in ascending order."""
    names = (name for name in _list_names(directory) if re.fullmatch(_UPDATE_COUNT_PATTERN, name))
    return sorted(int(name) for name in names if _is_checkpoint(directory / name))


def delete_checkpoint(path: Path) -> None:
    """Delete the checkpoint `path` atomically. A symlink and a user's files in it are kept."""
    if path.is_symlink():
        return
    user_entries = [entry.name for entry in path.iterdir() if not _is_orbax_entry(entry)]
    temporary_path = path.rename(path.with_name(path.name + _TEMPORARY_SUFFIX))
    for name in user_entries:
        path.mkdir(exist_ok=True)
        (temporary_path / name).rename(path / name)
    shutil.rmtree(temporary_path)


def delete_temporary_directories(directory: Path) -> None:
    """Delete what an interrupted save or deletion left in `directory`."""
    for name in _list_names(directory):
        if re.fullmatch(f"({_UPDATE_COUNT_PATTERN}){re.escape(_TEMPORARY_SUFFIX)}", name):
            shutil.rmtree(directory / name)


def _list_names(directory: Path) -> list[str]:
    """Return the names in `directory`. Unlike `Path.glob`, raise if it is unreadable."""
    try:
        return [path.name for path in directory.iterdir()]
    except FileNotFoundError, NotADirectoryError:
        return []


def _is_checkpoint(path: Path) -> bool:
    """Return whether Orbax saved a checkpoint as `path`. A renamed copy does not count."""
    if _METADATA_FILES.isdisjoint(_list_names(path)):
        return False
    with contextlib.suppress(FileNotFoundError):
        commit_message = (path / _COMMIT_FILE).read_bytes()  # ends in the path of the save
        if saved_name := re.search(rb"[/\\](\d+)$", commit_message):
            return saved_name[1].decode() == path.name
    return True


def _is_orbax_entry(path: Path) -> bool:
    is_array = (path / ".zarray").exists()
    return (
        is_array
        or path.name in _METADATA_FILES
        or bool(_STORAGE_ENTRY_PATTERN.fullmatch(path.name))
    )
