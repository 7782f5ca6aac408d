"""Migration of the `config` in a run's manifest. This module does not import JAX."""

import re
from typing import Any

# The settings that were added after the first release and before format 5, each with the value
# that runs trained with before it existed. These values must never change.
_IMPLICIT_SETTINGS = {
    "algorithm": "a2c",
    "antithetic": False,
    "auxiliary": False,
    "bank": 32,
    "belief": "gaussian",
    "bottleneck": False,
    "clip_ratio": 0.2,
    "end_to_end": False,
    "epochs": 1,
    "first_penalty": 1.0,
    "halve_value_error": True,
    "head_rate": 1.0,
    "layer_init": "normal",
    "minibatches": 1,
    "normalize_advantages": False,
    "objective": "elbo",
    "penalty_ramp": 0.5,
    "precision": "float32",
    "prediction_steps": 1,
    "prior": "previous",
    "segment": 0,
    "separate_critic": False,
    "siblings": 1,
    "successor_weight": 0.003,
    "warm_up": 0.0,
    "widest_basis": 2**31 - 1,
}


def migrate_config(config: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return `config`, the JSON object in a manifest of `format_version`, in the current format."""
    if format_version < 3:
        config = _migrate_to_format_3(config)
    if format_version < 5:
        config = _migrate_to_format_5(config)
    return config


def _migrate_to_format_3(config: dict[str, Any]) -> dict[str, Any]:
    conditions = [
        {
            **condition,
            "gamma": float(re.findall(r"gamma=([^,]+)", condition["identity"])[-1]),
            "kind": condition["agent"],
            "options": [],
            "losses": [],
            "blocks": [config["seeds"]],
            "origin": None,
        }
        for condition in config["conditions"]
    ]
    return config | {"keep": 1, "started_from": None, "conditions": conditions}


def _migrate_to_format_5(config: dict[str, Any]) -> dict[str, Any]:
    conditions = [
        condition | {"settings": _IMPLICIT_SETTINGS | condition["settings"], "preset_tables": None}
        for condition in config["conditions"]
    ]
    return config | {"conditions": conditions}
