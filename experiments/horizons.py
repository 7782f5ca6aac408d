"""Prediction-horizon study: does multi-step prediction give a more Bayes-like belief, or speed?"""

import pandas as pd

import pcmeta
from experiments.study import MEASURE_TITLES, StudyOptions, run_study_command

TASKS = ["bernoulli", "oracle", "tiger"]
OBJECTIVE_GRID = [{}, {"prediction_steps": 4}, {"objective": ["both", "successor"]}]
TARGET_SCORE = 0.95


def run_study(options: StudyOptions) -> pd.DataFrame:
    """Train and plot each objective; return each seed's dissimilarities and sample efficiency."""
    grid = options.run_sweep("grid", tasks=TASKS, agents="predictive", grid=OBJECTIVE_GRID)
    million_steps = pcmeta.steps_to(grid.curves(), TARGET_SCORE).rename("million_steps") / 1e6
    table = grid.table(pcmeta.compare_run).join(million_steps, on=million_steps.index.names)
    titles = {"million_steps": f"Million steps to a score of {TARGET_SCORE}"} | MEASURE_TITLES
    pcmeta.draw_settings(table, options.out / "horizons", titles)
    return table


if __name__ == "__main__":
    run_study_command("horizons", run_study)
