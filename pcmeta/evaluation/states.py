"""Collection of episodes, Bayes beliefs and agents' hidden states as NumPy arrays."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from pcmeta.agents.uniform import UniformAgent
from pcmeta.agents.views import get_views
from pcmeta.backend import resources
from pcmeta.backend.executors import detect_executor
from pcmeta.backend.prng import Stream, derive_key
from pcmeta.config.validation import INT32_MAX, validate_choice, validate_number
from pcmeta.envs.rollout import track_states, vmap_over_steps
from pcmeta.errors import check_input
from pcmeta.evaluation.histories import HISTORY_EPSILONS, get_bayes_view_size
from pcmeta.protocols import Agent, History, StateTracker
from pcmeta.storage.runs import Run, Stage, open_run
from pcmeta.tasks import Task
from pcmeta.utils.pytrees import index_tree
from pcmeta.utils.static import as_pytree

_UNIFORM_PLAYER = "uniform"
_PEAK_COPY_COUNT = 3  # copies of the states that exist while the result is assembled


class StateTrajectories(NamedTuple):
    """The result of `collect_states`. After an episode's end, all arrays are zero.

    Attributes:
        seeds: The training seed of each index on the first axis of `states`.
        mask: Whether each step is within its episode.
        first_observation: o_0.
        action: a_t, [time, episodes], with a third axis for continuous actions.
        reward: r_t.
        observation: o_{t+1}.
        belief: The exact belief before a_t, or None if the task has no Bayes reference.
        states: Each agent's state before a_t, by agent name and view.
    """

    seeds: np.ndarray
    mask: Bool[np.ndarray, "time episodes"]
    first_observation: Float[np.ndarray, "episodes features"]
    action: np.ndarray
    reward: Float[np.ndarray, "time episodes"]
    observation: Float[np.ndarray, "time episodes features"]
    belief: Float[np.ndarray, "time episodes size"] | None
    states: dict[str, dict[str, Float[np.ndarray, "seeds time episodes size"]]]


@jax.enable_x64(False)  # Agents run in float32, as in training, whatever the caller's setting.
def collect_states(
    run: Run | str | Path,
    task: str | None = None,
    *,
    player: str | Agent | None = None,
    episodes: int = 100,
    seed: int = 0,
    stage: Stage = "trained",
    updates: int | None = None,
) -> StateTrajectories:
    """Sample episodes, and replay them through the Bayes agent and every seed of a run's agents.

    Args:
        run: A run, or the path of its directory.
        task: One of the run's tasks. It is required if the run has several.
        player: The behavior policy: `bayes`, `exploring` (the same, with 30% random actions),
            `uniform`, the name of one of the run's agents (its first seed), or any agent. By
            default the Bayes agent, or the run's first agent if the task has no reference.
        episodes: The number of episodes.
        seed: The seed of the episodes.
        stage: Which weights the run's agents use, as in `Run.agent`.
        updates: The update count of the weights, instead of `stage`, as in `Run.agent`.

    Returns:
        NumPy arrays: `mask`, `action` and `reward` with the axes (time, episode); `observation`
        and `belief` with (time, episode, entry); `first_observation` with (episode, entry); and
        `states[agent][view]` with (seed, time, episode, entry).

    Raises:
        PcmetaError: If an argument is invalid, or the states would not fit in memory.
    """
    run = open_run(run, typed_tasks=[task])
    task_names = run.config.tasks
    check_input(
        task or len(task_names) == 1,
        f"task is required, since {run.path} has the tasks {', '.join(task_names)}; choose one",
    )
    task_name = task or task_names[0]
    episodes = validate_number("episodes", episodes, int, 1, INT32_MAX)
    key = derive_key(validate_number("seed", seed, int, 0, INT32_MAX), Stream.STATES)
    loaded_task = run.task(task_name)
    agents = {
        name: run.agent(task_name, name, stage=stage, updates=updates) for name in run.config.agents
    }
    _check_states_fit_in_memory(loaded_task, agents, len(run.seeds), episodes)

    behavior_agent = as_pytree(_resolve_player(loaded_task, agents, player))
    history = jax.jit(lambda agent: loaded_task.play(agent, key, episodes)[0])(behavior_agent)
    executor, shared = detect_executor(), (loaded_task, history)
    states = {name: executor.map(_read_views, shared, stacked) for name, stacked in agents.items()}
    belief = None
    if loaded_task.has_reference:
        belief = np.asarray(jax.jit(_read_views)(shared, loaded_task.bayes_agent())["full"])

    mask = np.asarray(history.mask) > 0
    action, reward, observation = map(np.array, history.steps)
    action[~mask] = 0
    first_observation = np.asarray(history.first_observation)
    return StateTrajectories(
        run.seeds, mask, first_observation, action, reward, observation, belief, states
    )


def _resolve_player(task: Task, agents: dict[str, Any], player: str | Agent | None) -> Agent:
    if player is None:
        player = "bayes" if task.has_reference else next(iter(agents))
    if not isinstance(player, str):
        return player
    validate_choice("player", player, [*agents, *HISTORY_EPSILONS, _UNIFORM_PLAYER])
    if player in agents:
        return index_tree(agents[player], 0)
    if player == _UNIFORM_PLAYER:
        return UniformAgent(task.actions)
    return task.bayes_agent(HISTORY_EPSILONS[player])


def _read_views(shared: tuple[Task, History], tracker: StateTracker) -> dict[str, Array]:
    """Return each view of the state of `tracker` along the history, [time, episodes, size]."""
    task, history = shared
    states, views = track_states(tracker, history), get_views(tracker, task.observation_size)
    mask = history.mask[..., None] > 0
    return {
        name: jnp.where(mask, vmap_over_steps(view.read)(states), 0) for name, view in views.items()
    }


def _check_states_fit_in_memory(
    task: Task, agents: dict[str, Any], seed_count: int, episode_count: int
) -> None:
    def read_initial_views(stacked_agent: Any) -> dict[str, Array]:
        agent = index_tree(stacked_agent, 0)
        state = agent.initial_state(jnp.zeros(task.observation_size))
        return {name: view.read(state) for name, view in agent.views().items()}

    view_shapes = [jax.eval_shape(read_initial_views, stacked) for stacked in agents.values()]
    elements_per_step = seed_count * sum(shape.size for shape in jax.tree.leaves(view_shapes))
    if task.has_reference:
        elements_per_step += get_bayes_view_size(task, "full")
    element_count = task.horizon * episode_count * elements_per_step
    required_bytes = _PEAK_COPY_COUNT * element_count * np.dtype(np.float32).itemsize
    free_bytes = resources.get_free_memory()
    check_input(
        required_bytes <= free_bytes,
        f"episodes={episode_count} needs about {required_bytes / 1e9:,.1f} GB of memory, but "
        f"{free_bytes / 1e9:,.1f} GB is free; request fewer episodes",
    )
