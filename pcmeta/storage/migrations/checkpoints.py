"""Migration of the tree in a checkpoint.

Checkpoints record their `format_version` from format 5 on. Earlier ones are told apart by their
keys.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

# The fields that format 5 renamed in the resume state. Each key is a regular expression for the
# path of their parent in the new names, so parents are listed before their children.
_RENAMED_FIELDS = {
    "": {"optimizer": "opt_state", "buffer": "replay_buffer", "totals": "diagnostic_sums"},
    # SOAP's statistics of one matrix. The predictive agent has two optimizers.
    r"opt_state-(?:inner_states-(?:head|model)-inner_state-)?1-\d+-": {
        "mean": "first_moment",
        "square": "second_moment",
        "left": "left_covariance",
        "right": "right_covariance",
    },
    "replay_buffer-": {"seen": "last_transition"},
    "lanes-": {"seen": "last_transition", "clock": "timestep", "world": "env_state"},
    "lanes-env_state-": {"hidden": "hidden_state", "shown": "card_types", "inner": "inner_state"},
    "(?:lanes|replay_buffer)-carry-": {"waves": "diagonal"},  # of the hybrid cell
}


def migrate_checkpoint(
    tree: dict[str, Any], resume_template: Mapping[str, np.ndarray] | None = None
) -> dict[str, Any]:
    """Return the tree of a checkpoint in the current format.

    Args:
        tree: The tree as Orbax restored it, which may lack the weights and the resume state.
        resume_template: The arrays of a new resume state by path, in leaf order. Without it, the
            resume state of an old checkpoint is dropped.
    """
    if "format_version" in tree:
        return tree
    if "yardstick" in tree:
        tree = _migrate_to_format_3(tree)
    return _migrate_to_format_5(tree, resume_template)


def _migrate_to_format_3(tree: dict[str, Any]) -> dict[str, Any]:
    tree = dict(tree)
    reference_returns = {"blind": math.nan} | tree.pop("yardstick")
    unrecorded = np.full(tree["curve"]["env_steps"].shape, np.nan)
    curve = {"total_return": unrecorded, "episode_length": unrecorded} | tree["curve"]
    return tree | {"reference_returns": reference_returns, "curve": curve, "kept": None}


def _migrate_to_format_5(
    tree: dict[str, Any], resume_template: Mapping[str, np.ndarray] | None
) -> dict[str, Any]:
    saved = tree.get("resume")
    if not (saved and resume_template):
        resume = None
    elif isinstance(saved, Mapping):
        resume = {_rename_resume_key(key, resume_template): array for key, array in saved.items()}
    else:
        resume = _name_resume_leaves(saved, resume_template)
    return tree | {"format_version": 5, "resume": resume}


def _name_resume_leaves(
    leaves: Sequence[np.ndarray], template: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Key by path the resume state of formats 1 and 2, a list of the first leaves of `template`.

    Those formats had no diagnostics, so their sums start at zero.
    """
    seed_count = len(leaves[0])
    diagnostic_sums = {
        key: np.zeros(seed_count, array.dtype)
        for key, array in template.items()
        if key.startswith("diagnostic_sums-")
    }
    return diagnostic_sums | dict(zip(template, leaves, strict=False))


def _rename_resume_key(key: str, current_keys: Collection[str]) -> str:
    """Return the format 5 path of a resume state array of format 3 or 4.

    Renaming stops as soon as the path is among `current_keys`. So the fields of a user's optimizer,
    cell or environment keep their names, even if a built-in one had the same.
    """
    for parent_pattern, new_names in _RENAMED_FIELDS.items():
        if key in current_keys:
            break
        match = re.fullmatch(f"({parent_pattern})([^-]+)(.*)", key)
        if match and match[2] in new_names:
            key = match[1] + new_names[match[2]] + match[3]
    return key
