"""Synthetic results for arbitrary agents, to test tables and figures without training."""

import itertools
from types import SimpleNamespace

import numpy as np
import pandas as pd

from pcmeta.envs.actions import DiscreteActions
from pcmeta.similarity.dissimilarity import DIRECTIONS, MEASURES
from pcmeta.similarity.results import STAGES, ComparisonKey, ComparisonResults

DIAGNOSTICS = [
    *("policy_loss", "value_loss", "entropy", "model_loss", "kl", "gradient_norm"),
    "explained_variance",
]
# Both names are invalid mathtext, so Matplotlib fails on them unless they are escaped.
CUSTOM_LOSS = "_my $loss_{$"
SPECIAL_CHARACTER_NAME = "_my $cell_{2$ <b>"
AGENT_KINDS = {
    "rl2": "rl2",
    "predictive": "predictive",
    SPECIAL_CHARACTER_NAME: "rl2",
    "rl2:cell=lstm": "rl2",
    "predictive:hidden=64,kl_weight=0.01": "predictive",
    "python:mine.agent": "rl2",
    "predictive:cell=python:my_package.memories.GatedLinearCell,hidden=256,algorithm=ppo": (
        "predictive"
    ),
    '=a,"b"': "rl2",
    "W" * 40: "rl2",
    "rl2:cell=attention": "rl2",
}


def get_first_kinds(count):
    """Return the first `count` entries of AGENT_KINDS."""
    return dict(itertools.islice(AGENT_KINDS.items(), count))


class StubRun:
    """A stand-in for a finished `Run`.

    The agent at index n converges to a regret of (n + 1) / 10 · (1 + seed / 20), and its
    dissimilarities are a tenth of that.
    """

    def __init__(self, path, agent_kinds, tasks=("bernoulli",), seeds=6, started_from=None):
        self.path = path
        self.seeds = np.arange(seeds)
        self.unfinished_conditions = []
        self.versions = {"pcmeta": "0"}
        conditions = [
            SimpleNamespace(
                task=task, agent=agent, update_count=80, to_dict=lambda: {"settings": {"hidden": 8}}
            )
            for task, agent in itertools.product(tasks, agent_kinds)
        ]
        self.config = SimpleNamespace(
            agents=list(agent_kinds),
            agent_kinds=agent_kinds,
            tasks=list(tasks),
            conditions=conditions,
            seeds=seeds,
            preset_description="fast",
            started_from=started_from,
            diagnostic_columns=[*DIAGNOSTICS, CUSTOM_LOSS],
            get_run_options=lambda: {"seeds": seeds},
        )

    def get_saved_updates(self, condition):
        return condition.update_count

    def task(self, name):
        bayes_agent = SimpleNamespace(views=lambda: {"paper": SimpleNamespace(labels=())})
        return SimpleNamespace(
            family=name,
            env=SimpleNamespace(episode_count=1),
            actions=DiscreteActions(2),
            has_reference=True,
            bayes_agent=lambda: bayes_agent,
        )

    def curves(self):
        pairs = itertools.product(self.config.conditions, self.seeds)
        return pd.concat(itertools.starmap(self._make_curve, pairs), ignore_index=True)

    def summary(self):
        return self.curves().groupby(["task", "agent", "seed"]).tail(1)

    def make_comparison_results(self):
        keys = list(self._iterate_comparison_keys())
        table = pd.DataFrame(
            self._make_comparison_row(key, seed, direction)
            for key, seed, direction in itertools.product(keys, self.seeds, DIRECTIONS)
        )
        floor = table.drop(columns=["agent", "stage", "state"])
        tracked = table.query("stage == 'trained' and state == 'paper' and reference != 'bayes'")
        return ComparisonResults(
            table=table,
            floor=floor.assign(**dict.fromkeys(MEASURES, 1e-3)),
            intermediate=tracked.assign(stage=15),
            state_samples=dict.fromkeys(keys, _make_state_samples()),
            agents_with_belief=set(table.agent[table.state == "hidden"]),
        )

    def _make_curve(self, condition, seed):
        updates = np.arange(0, 90, 10)
        final_regret = (1 + self.config.agents.index(condition.agent)) / 10 * (1 + seed / 20)
        regret = final_regret + 5 * np.exp(-updates / 5)
        loss = np.where(updates > 0, regret, np.nan)
        columns = {
            "task": condition.task,
            "agent": condition.agent,
            "seed": seed,
            "updates": updates,
            "env_steps": 1000 * updates,
            "return": 10 - regret,
            "regret": regret,
            "score": 1 - regret / 6,
            "reference": "optimal",
            "horizon": 5,
            "gamma": 1,
            "episode_length": 5,
            "status": "ok",
            **dict.fromkeys(DIAGNOSTICS, loss),
            CUSTOM_LOSS: loss if condition.agent == SPECIAL_CHARACTER_NAME else np.nan,
        }
        if self.config.agent_kinds[condition.agent] == "rl2":
            columns |= {"model_loss": np.nan, "kl": np.nan}
        return pd.DataFrame(columns)

    def _iterate_comparison_keys(self):
        for condition in self.config.conditions:
            is_rl2 = self.config.agent_kinds[condition.agent] == "rl2"
            states = ["paper", "pca" if is_rl2 else "hidden"]
            if "lstm" in condition.agent:
                states.append("carry")
            for fields in itertools.product(STAGES, states, ("bayes", "exploring")):
                yield ComparisonKey(condition.task, condition.agent, *fields)

    def _make_comparison_row(self, key, seed, direction):
        value = (1 + self.config.agents.index(key.agent)) / 100 * (1 + seed / 20)
        return {
            **key._asdict(),
            "seed": seed,
            "direction": direction,
            "test_overlap": 0.0,
            "mapper": "fast",
            "d_o_bound": 1.0,
            "d_q_bound": 1.0,
            **dict.fromkeys([*MEASURES, "d_s_raw"], value),
            **{f"{measure}_constant": 1.0 for measure in MEASURES},
        }


def _make_state_samples():
    rng = np.random.default_rng(0)
    samples = {"mask": np.ones((5, 8)), "seed": 0}
    for name in ("agent", "bayes", *DIRECTIONS):
        samples[name] = rng.normal(size=(5, 8, 3))
        samples[f"{name}_policy"] = rng.dirichlet([1, 1], (5, 8))
    return samples
