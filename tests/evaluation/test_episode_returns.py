from types import SimpleNamespace

import numpy as np
import pytest

from pcmeta import make_task
from pcmeta.evaluation.episode_returns import sum_rewards_by_episode, tabulate_episode_returns
from pcmeta.protocols import Experience, History
from pcmeta.utils.pytrees import stack_trees


def test_rewards_are_split_at_the_start_flags():
    rewards = np.float32([[1, 2, 4, 8], [1, 2, 0, 0]]).T
    next_flags = np.float32([[0, 0, 1, 1], [1, 1, 0, 0]]).T[..., None]
    history = History(np.ones((2, 1), np.float32), Experience(rewards, rewards, next_flags))
    np.testing.assert_array_equal(sum_rewards_by_episode(history, 2).T, [[7, 8], [1, 2]])


def test_table_matches_closed_forms():
    # In each episode, an agent tries one cell: the centre, or one of the four next to it.
    spec = "dark_room:size=3,episode_length=1,episode_count=2"
    tasks = {name: make_task(name) for name in (spec, "oracle")}
    conditions = [SimpleNamespace(task=name, agent="uniform") for name in tasks]
    run = SimpleNamespace(
        config=SimpleNamespace(tasks=list(tasks), conditions=conditions),
        seeds=np.array([3]),
        task=tasks.get,
        get_saved_updates=lambda condition: 1,
        agent=lambda task, agent: stack_trees([tasks[task].bayes_agent(epsilon=1.0)]),
    )
    table = tabulate_episode_returns(run)
    # Posterior sampling tries an outer cell again if it samples a corner beyond that cell.
    retry_probability = 8 / 9 * 2 / 8 * 1 / 2
    expected = {
        "uniform": [1 / 9, 1 / 9],
        "bayes": [1 / 9, 2 / 9],
        "posterior sampling": [1 / 9, 1 / 9 + 8 / 9 * (1 - retry_probability) / 8],
    }
    assert set(table.task) == {spec}
    assert table.seed.dropna().tolist() == [3, 3]
    for agent, returns in expected.items():
        rows = table[table.agent == agent]
        assert rows.episode.tolist() == [1, 2]
        assert rows.total_return.tolist() == pytest.approx(returns, abs=4 * rows["sem"].max())
