"""Reading the manifest of a run, a grid or a search. This module does not import JAX."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pcmeta.config.run_config import RunConfig
from pcmeta.errors import PcmetaError, check_input
from pcmeta.storage.migrations import check_format_version
from pcmeta.storage.migrations.manifests import migrate_config

RUN_MANIFEST = "config.json"
GRID_MANIFEST = "grid.json"
SEARCH_MANIFEST = "search.json"
GROWTH_MANIFEST = "growth.json"  # replaces RUN_MANIFEST when a growth has finished
BEST_DIRECTORY = "best"  # the run of the winners, in the directory of a search


class RunManifest(NamedTuple):
    """The content of a run's config.json.

    Attributes:
        config: What the run trains.
        versions: The versions of the libraries that wrote the manifest, by name.
    """

    config: RunConfig
    versions: dict[str, str]


def read_config(manifest_path: Path) -> RunManifest:
    """Read the run manifest at `manifest_path`, and migrate it to the current format.

    Raises:
        PcmetaError: If the file is missing, unreadable, damaged or of a later format.
    """

    def parse_run(content: dict[str, Any]) -> RunManifest:
        config = migrate_config(content["config"], content["format_version"])
        return RunManifest(RunConfig.from_dict(config), content["versions"])

    directory = manifest_path.parent
    check_input(
        not (directory / GRID_MANIFEST).exists(),
        f"{directory} is a grid; name the run of one setting, which is a directory inside it",
    )
    check_input(
        manifest_path.exists() or not (directory / SEARCH_MANIFEST).exists(),
        f"{directory} is a search; name the run of its winners, {directory / BEST_DIRECTORY}",
    )
    return read_manifest(manifest_path, "run", parse_run)


def read_grid_points(manifest_path: Path) -> dict[str, dict[str, Any]]:
    """Return the settings of each point in the grid manifest at `manifest_path`, by label."""

    def parse_points(content: dict[str, Any]) -> dict[str, dict[str, Any]]:
        points = dict(content["points"])
        for label in points:
            if label == ".." or Path(label).name != label:
                raise ValueError(f"the label {label!r} is not the name of a subdirectory")
        return points

    return read_manifest(manifest_path, "grid", parse_points)


def is_run_or_grid(directory: Path) -> bool:
    """Return whether `directory` has a manifest that pcmeta wrote, including a search's."""
    for name in (RUN_MANIFEST, GRID_MANIFEST, SEARCH_MANIFEST):
        manifest_path = directory / name
        # Another program's config.json may hold anything.
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if manifest_path.is_file():
                content = json.loads(manifest_path.read_bytes())
                if content["format_version"] and content["versions"]["pcmeta"]:
                    return True
    return False


def read_manifest[Parsed](
    path: Path,
    kind: Literal["run", "grid", "search"],
    parse_content: Callable[[dict[str, Any]], Parsed],
) -> Parsed:
    """Return `parse_content` of the JSON in `path`. Every failure becomes a `PcmetaError`."""
    try:
        json_bytes = path.read_bytes()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise PcmetaError(f"{path.parent} is not a {kind}: it has no {path.name}") from error
    except OSError as error:
        raise PcmetaError(f"cannot read {path}: {error.strerror}") from error
    try:
        content = json.loads(json_bytes)
        check_format_version(content["format_version"], path.parent)
        return parse_content(content)
    except (ValueError, LookupError, TypeError) as error:
        raise PcmetaError(f"{path} is damaged, or is not a {kind}'s: {error!r}") from error
