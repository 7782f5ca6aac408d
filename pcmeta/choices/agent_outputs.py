"""Compute an agent's policy and state along recorded trials."""

from collections import OrderedDict

from pcmeta.agents.views import get_views
from pcmeta.choices.trials.recording import Recording
from pcmeta.choices.trials.teacher_forcing import TrialOutputs, unroll_on_trials
from pcmeta.envs.actions import ContinuousActions
from pcmeta.protocols import Agent, Experience, State, StepIndex, Vector
from pcmeta.tasks import Task


def compute_agent_outputs(agent: Agent, recording: Recording) -> TrialOutputs:
    """Unroll `agent` on the answered trials of `recording`, by teacher forcing.

    Returns:
        Arrays of shape [trials, ...], with the values before each choice:

        - `mean`, `std`: the policy's moments, if the actions are continuous.
        - `p`: the action probabilities, if the actions are discrete or one-dimensional.
        - `state`: the result of `get_state_vector`.
    """
    return unroll_on_trials(recording.task, agent, _step_agent, recording.trials)


def get_state_vector(task: Task, agent: Agent, state: State) -> Vector:
    """Return `state` in the first view of `agent` on `task`, which is the one that analyses use."""
    view, *_ = get_views(agent, task.observation_size).values()
    return view.read(state)


def _step_agent(
    task: Task, agent: Agent, state: State, experience: Experience, step: StepIndex
) -> tuple[TrialOutputs, State]:
    policy = agent.policy(state)
    outputs: TrialOutputs = OrderedDict()  # `jit` would sort the keys of a plain dictionary
    if isinstance(task.actions, ContinuousActions):
        outputs |= {"mean": policy.mean(), "std": policy.stddev()}
    if task.actions.example_action.size == 1:
        outputs["p"] = task.actions.compute_probabilities(policy)
    outputs["state"] = get_state_vector(task, agent, state)
    return outputs, agent.update(state, experience)
