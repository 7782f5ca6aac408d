"""Runs and tables of trials that the tests of `pcmeta.choices` share."""

import functools
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

import pcmeta
from pcmeta import Run
from pcmeta.agents.learned import LearnedAgent
from pcmeta.envs.rollout import vmap_over_steps
from pcmeta.runner.planning import plan_run
from pcmeta.runner.request import SweepRequest
from pcmeta.utils.pytrees import index_tree, stack_trees

# It has the agents rl2 and predictive, partly trained on TIGER_TASK.
TIGER_RUN_PATH = Path(__file__).parents[1] / "data" / "run-v1"
TIGER_TASK = "tiger:horizon=3"
TIGER_HEADER = "episode,action,reward,observation\n"
TIGER_ROWS = "a,0,-1,0\na,0,-1,0\na,2,10,2\nb,1,-100,2\n"
BANDIT_TASK = "bernoulli:horizon=2,gamma=1"


class SingleAgentRun(Run):
    """A run with one seed of one agent, `rl2`, which needs neither a directory nor training.

    The agent defaults to a network with random weights for the first task.
    """

    unfinished_conditions = ()

    def __init__(self, *tasks, agent=None):
        tasks = [pcmeta.make_task(task) for task in tasks]
        self.path = Path("run")
        self.config = make_run_config(tasks)
        self.tasks_by_name = {task.name: task for task in tasks}
        self.first_task = tasks[0]
        self.stub_agent = agent or make_random_agent(tasks[0], self.config.conditions[0])

    def task(self, name):
        return self.tasks_by_name[name]

    def agent(self, task, agent, seed=None, stage="trained"):
        return stack_trees([self.stub_agent]) if seed is None else self.stub_agent

    def find_task_name(self, task):
        return task.name if task.name in self.tasks_by_name else None


get_cached_run = functools.cache(SingleAgentRun)


def make_run_config(tasks):
    request = SweepRequest.from_options(agents="rl2", seeds=1)
    absent_path = TIGER_RUN_PATH / "absent"
    return plan_run(absent_path, request, tasks, request.agents, {"hidden": 4}, None).config


def make_random_agent(task, condition):
    network = task.build_network(condition.agent_config)
    init = functools.partial(
        network.init,
        method=lambda module, observation: module.policy(module.initial_state(observation)),
    )
    shapes = jax.eval_shape(init, jax.random.key(0), np.zeros(task.observation_size))
    rng = np.random.default_rng(0)
    variables = jax.tree.map(lambda leaf: np.float32(rng.normal(0, 0.4, leaf.shape)), shapes)
    return LearnedAgent(network, variables["params"])


class AgentTrials(NamedTuple):
    """An agent's own trials, with its state and its action probabilities before each."""

    trials: pd.DataFrame
    states: np.ndarray
    probabilities: np.ndarray


def collect_agent_trials(task, agent, episode_count):
    """Roll out `agent`, and return its trials with the episodes interleaved."""

    @jax.jit
    def roll_out(agent):
        history, states = task.play(agent, jax.random.key(0), episode_count)
        probabilities = vmap_over_steps(
            lambda state: task.actions.compute_probabilities(agent.policy(state))
        )(states)
        steps = history.steps._replace(action=task.actions.clip_action(history.steps.action))
        state_vectors = vmap_over_steps(agent.views()["paper"].read)(states)
        return history.mask, history.first_observation, (steps, state_vectors, probabilities)

    mask, first_observation, by_step = jax.device_get(roll_out(agent))
    step, episode = np.nonzero(mask)
    (action, reward, observation), states, probabilities = index_tree(by_step, (step, episode))
    trials = pd.DataFrame({"episode": episode, "action": action.ravel(), "reward": reward})
    if task.family == "tiger":
        trials["observation"] = observation.argmax(1)
    elif task.family == "cart":
        trials["observation"] = observation[:, 0]
    else:
        for index in range(task.observation_size):
            trials[f"observation_{index}"] = observation[:, index]
            trials[f"first_observation_{index}"] = np.where(
                step == 0, first_observation[episode, index], np.nan
            )
    return AgentTrials(trials, states, probabilities)


def make_trials(*rows):
    """Return a table from rows of (episode, action, reward) and, optionally, an observation."""
    columns = ["episode", "action", "reward", "observation"]
    return pd.DataFrame(rows, columns=columns[: len(rows[0])])


def get_vector_columns(table, name):
    """Return the column `name`, or `name_0`, `name_1`, ..., as an array [rows, size]."""
    return table.filter(regex=rf"^{name}(_\d+)?$").to_numpy()
