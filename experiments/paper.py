"""Replication study: the preset `paper`, shortened to two hours on two cores, against `fast`."""

import pandas as pd

import pcmeta
from experiments.study import MEASURE_TITLES, StudyOptions, run_study_command

STEPS_BY_TASK = {"bernoulli": 100_000_000, "oracle": 60_000_000}
# The paper's Fig. 3 uses the Bayes agent's histories instead of exploring ones.
FIGURE_3_TITLES = {
    column.replace("exploring", "bayes"): title for column, title in MEASURE_TITLES.items()
}


def run_study(options: StudyOptions) -> pd.DataFrame:
    """Train and plot both presets, and return each seed's regret and dissimilarities."""
    runs = [
        options.run_sweep(task, preset="paper", tasks=task, steps=steps, curve_points=64)
        for task, steps in STEPS_BY_TASK.items()
    ]
    runs.append(options.run_sweep("fast", tasks=list(STEPS_BY_TASK)))
    curves = pd.concat(run.curves().assign(setting=run.config.preset) for run in runs)
    pcmeta.draw_curves(curves, options.out / "curves")
    table = pd.concat(pcmeta.compare_run(run).assign(setting=run.config.preset) for run in runs)
    pcmeta.draw_settings(table, options.out / "paper", FIGURE_3_TITLES)
    return table


if __name__ == "__main__":
    run_study_command("paper", run_study)
