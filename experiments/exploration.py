"""Exploration study: which settings decide whether an agent learns to pull the oracle arm?"""

from typing import Any

import pandas as pd

import pcmeta
from experiments.study import StudyOptions, run_study_command

TASK = "oracle"
HIGH_ENTROPY = {"entropy_weight": 2.6, "final_entropy": 0.012}  # RL²'s schedule under `fast`
PAPER_ENTROPY = {"entropy_weight": 0.3, "final_entropy": 1}
WIDE_INPUT_SPREAD = {"input_spread": 300}  # the input weights of `paper` are 1/20 of `fast`'s
SWEEPS_BY_PRESET: dict[str, dict[str, Any]] = {
    "paper": {
        "agents": "rl2",
        "steps": 16_000_000,
        "grid": [HIGH_ENTROPY, WIDE_INPUT_SPREAD, HIGH_ENTROPY | WIDE_INPUT_SPREAD],
    },
    "fast": {"grid": [{}, PAPER_ENTROPY, {"input_spread": 1}]},
}


def run_study(options: StudyOptions) -> pd.DataFrame:
    """Train and plot minimal changes to both presets, and return each seed's summary."""
    tables = []
    for preset, sweep_options in SWEEPS_BY_PRESET.items():
        grid = options.run_sweep(preset, preset=preset, tasks=TASK, keep=1, **sweep_options)
        summary = grid.summary()
        tables.append(summary.assign(setting=f"{preset}: " + summary.setting))
    table = pd.concat(tables, ignore_index=True)
    pcmeta.draw_settings(table, options.out / "exploration", ["score"])
    return table


if __name__ == "__main__":
    run_study_command("exploration", run_study)
