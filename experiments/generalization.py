"""Generalization study: do agents transfer like a Bayes agent with the training task's prior?"""

import pandas as pd

import pcmeta
from experiments.study import StudyOptions, run_study_command

# For each training task, the options that are changed in its test tasks.
TASK_SHIFTS = {
    "bernoulli": ["alpha=4", "beta=4", "alpha=4,beta=4", "alpha=0.3,beta=0.3", "horizon=120"],
    "tiger": ["accuracy=0.65", "accuracy=0.95", "horizon=60"],
    "dynamic": ["stay=0.7", "stay=0.98"],
}


def run_study(options: StudyOptions) -> pd.DataFrame:
    """Train on each task, plot the regret on its shifted tasks, and return the evaluations."""
    run = options.run_sweep("run", tasks=list(TASK_SHIFTS))
    table = pd.concat(
        pcmeta.evaluate_run(run, [task, *(f"{task}:{shift}" for shift in shifts)], trained_on=task)
        for task, shifts in TASK_SHIFTS.items()
    )
    # The test task's Bayes agent is not plotted, because its regret is 0 by definition.
    plotted_rows = table[table.agent != "bayes"].rename(
        columns={"task": "tested_on", "trained_on": "task"}
    )
    titles = {"regret": "Regret, against the new task's Bayes agent"}
    pcmeta.draw_settings(plotted_rows, options.out / "generalization", titles, by="tested_on")
    return table


if __name__ == "__main__":
    run_study_command("generalization", run_study)
