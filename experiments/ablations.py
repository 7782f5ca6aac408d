"""Ablation study: which components of the two agents make a representation Bayes-like?"""

import itertools
from typing import Any

import pandas as pd

import pcmeta
from experiments.study import MEASURE_TITLES, StudyOptions, run_study_command

TASKS = ["bernoulli", "oracle"]
GRIDS_BY_AGENT: dict[str, list[dict[str, Any]]] = {
    "predictive": [
        {},
        {"kl_weight": [0, 0.01]},
        # This uses the paper's KL weight, because at the preset's the prior has almost no effect.
        {"kl_weight": 0.01, "prior": "fixed"},
        {"belief": "point"},
        {"end_to_end": True},
        {"latent": [1, 2, 16]},
    ],
    "rl2": [{}, {"bottleneck": True}, {"auxiliary": True}, {"bottleneck": True, "auxiliary": True}],
}
# Multipliers of the preset's learning rates, by optimizer. docs/studies.md describes their search.
LEARNING_RATE_FACTORS = {"adam": 1, "muon": 3}


def list_optimizer_variants(task: str, agent: str) -> list[dict[str, Any]]:
    """Return a grid point for each other optimizer, with its learning rates for `task`, `agent`."""
    preset = pcmeta.preset_settings(task, agent)
    return [
        {
            "optimizer": optimizer,
            "learning_rate": round(factor * preset.learning_rate, 6),
            "model_learning_rate": round(factor * preset.model_learning_rate, 6),
        }
        for optimizer, factor in LEARNING_RATE_FACTORS.items()
    ]


def run_study(options: StudyOptions) -> pd.DataFrame:
    """Train and plot every variant, and return each seed's regret and dissimilarities."""
    tables = []
    for task, agent in itertools.product(TASKS, GRIDS_BY_AGENT):
        variants = GRIDS_BY_AGENT[agent] + list_optimizer_variants(task, agent)
        grid = options.run_sweep(f"{task}-{agent}", tasks=task, agents=agent, grid=variants)
        tables.append(grid.table(pcmeta.compare_run))
    table = pd.concat(tables, ignore_index=True)
    table["variant"] = table.optimizer.fillna(table.setting)
    pcmeta.draw_settings(table, options.out / "ablations", MEASURE_TITLES, by="variant")
    return table


if __name__ == "__main__":
    run_study_command("ablations", run_study)
