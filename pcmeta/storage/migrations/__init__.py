"""Migrations from every released run format to the current one.

They are applied in memory when a file is loaded, so all other code sees only the current format.
The manifest and each checkpoint have their own version, since a resumed run contains both old and
new checkpoints. To change a saved name or add a setting, increment `FORMAT_VERSION` and add a step.

| Format | Changes                                                                   |
|--------|---------------------------------------------------------------------------|
| 2      | grids                                                                     |
| 3      | seed blocks, weight snapshots, fingerprints, resume state keyed by path   |
| 4      | checkpoints that several hosts write                                      |
| 5      | `preset_tables`, a version in each checkpoint, renamed resume state keys  |
"""

from pathlib import Path

from pcmeta.errors import check_input

FORMAT_VERSION = 5


def check_format_version(format_version: int, path: Path) -> None:
    """Raise `PcmetaError` if `format_version`, which `path` has, is from a later release."""
    check_input(
        format_version <= FORMAT_VERSION,
        f"{path} has format version {format_version}, but this release reads at most "
        f"{FORMAT_VERSION}; upgrade pcmeta",
    )
