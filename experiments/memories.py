"""Architecture study: does the recurrent cell or the algorithm make an agent more Bayes-like?"""

from typing import NamedTuple

import pandas as pd

import pcmeta
from experiments.study import MEASURE_TITLES, StudyOptions, run_study_command

# On tiger the preset's hidden size is meant for the hybrid cell, whose GRU has half of it.
SETTINGS_BY_TASK: dict[str, dict[str, int]] = {
    "bernoulli": {},
    "oracle": {},
    "tiger": {"hidden": 32, "steps": 1_000_000},
}
AGENT_KINDS = ["rl2", "predictive"]
# PPO uses the GRU, so that it differs from that variant only in the algorithm.
OPTIONS_BY_VARIANT = {
    "RNN": "cell=rnn",
    "GRU": "cell=gru",
    "LSTM": "cell=lstm",
    "linear": "cell=linear",
    "attention": "cell=attention",
    "GRU with PPO": "cell=gru,algorithm=ppo",
}


class AgentLabels(NamedTuple):
    """The values of an agent spec in the columns `agent` and `variant`."""

    kind: str
    variant: str


def label_agent_specs() -> dict[str, AgentLabels]:
    """Return the labels of every agent spec in the study."""
    return {
        f"{kind}:{agent_options}": AgentLabels(kind, variant)
        for variant, agent_options in OPTIONS_BY_VARIANT.items()
        for kind in AGENT_KINDS
    }


def run_study(options: StudyOptions) -> pd.DataFrame:
    """Train and plot every variant, and return each seed's regret and dissimilarities."""
    labels_by_spec = label_agent_specs()
    tables = []
    for task, settings in SETTINGS_BY_TASK.items():
        run = options.run_sweep(task, tasks=task, agents=list(labels_by_spec), keep=1, **settings)
        tables.append(pcmeta.compare_run(run, histories="exploring"))
    table = pd.concat(tables, ignore_index=True).rename(columns={"agent": "spec"})
    table[["agent", "variant"]] = table.spec.map(labels_by_spec).tolist()
    pcmeta.draw_settings(table, options.out / "memories", MEASURE_TITLES, by="variant")
    return table


if __name__ == "__main__":
    run_study_command("memories", run_study)
