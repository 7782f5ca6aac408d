"""The adapters of XLand-MiniGrid, NAVIX and Jumanji, compared with the libraries themselves."""

import importlib.metadata
import sys

import gymnasium
import jax
import jax.numpy as jnp
import jumanji
import navix
import numpy as np
import pytest
import xminigrid
from figure_stubs import stub_sweep_figures  # noqa: F401
from support import TINY_SETTINGS
from xminigrid import benchmarks
from xminigrid.core.constants import TILES_REGISTRY, Colors, Tiles
from xminigrid.core.goals import AgentHoldGoal
from xminigrid.core.rules import EmptyRule

import pcmeta
from pcmeta.config.trust import CodeSpec
from pcmeta.envs.gymnax_adapter import GymnaxAdapter
from pcmeta.envs.suites import jumanji as jumanji_suite
from pcmeta.envs.suites import navix as navix_suite
from pcmeta.envs.suites import xminigrid as xminigrid_suite
from pcmeta.envs.suites.base import SuiteParams
from pcmeta.errors import PcmetaError
from pcmeta.storage.fingerprints.tasks import ENVIRONMENT, fingerprint_task

KEY = jax.random.key(0, impl="threefry2x32")
KNAPSACK = "jumanji:Knapsack-v1:horizon=8"


def run_actions(suite_env, actions, time_limit):
    """Return the `GymnaxStep`s of `actions`, which has the shape (episodes, steps), from `KEY`."""
    env = GymnaxAdapter.from_env(suite_env, SuiteParams(time_limit), time_limit)

    def take_step(state, action):
        step = env.step_fn(KEY, state, action)
        return step.state, step._replace(state=None)

    def run_episode(actions):
        return jax.lax.scan(take_step, env.reset_fn(KEY)[1], actions)[1]

    return jax.device_get(jax.jit(jax.vmap(run_episode))(jnp.array(actions)))


def run_library(step_fn, timestep, actions):
    """Return the stacked timesteps that a library's `step_fn(timestep, action)` gives."""

    def take_step(timestep, action):
        timestep = step_fn(timestep, action)
        return timestep, timestep

    return jax.lax.scan(take_step, timestep, jnp.array(actions))[1]


def decode_grid(observations, shape, category_counts):
    """Invert the one-hot encoding of symbolic grids, which have `shape` together."""
    cells = observations.reshape(*shape[:-1], sum(category_counts))
    channels = np.split(cells, np.cumsum(category_counts)[:-1], -1)
    assert all((channel.sum(-1) == 1).all() for channel in channels)
    return np.stack([channel.argmax(-1) for channel in channels], -1)


def assert_goal_terminates_and_limit_truncates(steps):
    """Check two episodes, of which only the first reaches the goal, on the limit's last step."""
    assert steps.terminated[:, -1].tolist() == [True, False]
    assert steps.truncated[1, -1]
    assert not (steps.terminated | steps.truncated)[:, :-1].any()


def test_xminigrid_matches_the_library():
    name, path = "MiniGrid-Empty-5x5", [0, 0, 1, 0, 0]  # 0 moves forward, and 1 turns right
    suite_env = xminigrid_suite.make_env(name, view_size=3)
    assert suite_env.default_params == SuiteParams(4 * 5 * 5)
    steps = run_actions(suite_env, [path, [1] * 5], time_limit=5)
    assert_goal_terminates_and_limit_truncates(steps)
    np.testing.assert_allclose(steps.reward[0], [0, 0, 0, 0, 1 - 0.9], atol=1e-6)

    env, params = xminigrid.make(name, view_size=3)
    expected = jax.jit(
        lambda: run_library(jax.tree_util.Partial(env.step, params), env.reset(params, KEY), path)
    )().observation
    actual = decode_grid(steps.observation[0], expected.shape, (13, 12))
    np.testing.assert_array_equal(actual, expected)


def test_xland_samples_a_ruleset_at_each_reset(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmarks, "DATA_PATH", str(tmp_path))
    name = "XLand-MiniGrid-R1-9x9"
    with pytest.raises(PcmetaError, match=r"needs the file .*load_benchmark\('trivial-21k'\)"):
        xminigrid_suite.make_env(name, benchmark="trivial-21k")

    tiles = TILES_REGISTRY[Tiles.BALL, jnp.array([Colors.RED, Colors.BLUE])]
    goals = jnp.stack([AgentHoldGoal(tile).encode() for tile in tiles])
    rulesets = {
        "goals": goals,
        "rules": jnp.tile(EmptyRule().encode(), (2, 1, 1)),
        "init_tiles": jnp.stack([tiles, tiles]),
        "num_rules": jnp.zeros(2, int),
    }
    benchmarks.save_bz2_pickle(rulesets, str(tmp_path / "trivial_21k"))
    env = xminigrid_suite.make_env(name, benchmark="trivial-21k")

    def sample_goal(key):
        return env.reset_env(key, env.default_params)[1].inner_state.state.goal_encoding

    sampled = jax.jit(jax.vmap(sample_goal))(jax.random.split(KEY, 32))
    np.testing.assert_array_equal(np.unique(sampled, axis=0), goals)


def test_navix_matches_the_library():
    name, path = "Navix-Empty-5x5-v0", [2, 2, 1, 2, 2]  # 2 moves forward, and 1 turns right
    suite_env = navix_suite.make_env(name)
    assert suite_env.default_params == SuiteParams(4 * 5 * 5)
    steps = run_actions(suite_env, [path, [1] * 5], time_limit=5)
    assert_goal_terminates_and_limit_truncates(steps)

    env = navix.make(name, max_steps=5)
    expected = jax.jit(lambda: run_library(env.step, env.reset(KEY), path))()
    actual = decode_grid(steps.observation[0], expected.observation.shape, (11, 6, 4))
    np.testing.assert_array_equal(actual, expected.observation)
    np.testing.assert_array_equal(steps.reward[0], expected.reward)
    assert steps.reward[0, -1] > 0


def test_jumanji_time_limit_is_a_truncation():
    env = jumanji.make("RubiksCube-v0", time_limit=2)
    steps = run_actions(jumanji_suite.JumanjiAdapter(env), [[0, 4]], time_limit=2)
    assert steps.truncated.tolist() == [[False, True]]
    assert not steps.terminated.any()
    assert env.time_limit == 2


def test_jumanji_flattens_actions_and_masks_in_row_major_order():
    suite_env = jumanji_suite.make_env("Minesweeper-v0")
    assert suite_env.default_params == SuiteParams(10 * 10 - 10)
    observation = run_actions(suite_env, [[27]], time_limit=90).observation[0, 0]

    env = jumanji.make("Minesweeper-v0")
    expected = jax.jit(lambda: env.step(env.reset(KEY)[0], jnp.array([2, 7]))[1].observation)()
    board = decode_grid(observation[:1000], (10, 10, 1), (10,))[..., 0] - 1
    np.testing.assert_array_equal(board, expected.board)
    assert observation[1000:1002].tolist() == [expected.num_mines, expected.step_count]
    assert np.flatnonzero(observation[1002:] == 0).tolist() == [27]


def test_suite_run_reopens_and_resumes_without_trust(tmp_path):
    options = {"tasks": [KNAPSACK], "agents": ["rl2:cell=gru"], "steps": 1} | TINY_SETTINGS
    pcmeta.sweep(tmp_path, seeds=1, **options)
    assert len(pcmeta.sweep(tmp_path, seeds=2, **options).seeds) == 2
    assert CodeSpec("task", KNAPSACK).key is None
    task = pcmeta.Run(tmp_path).task(KNAPSACK)
    tracer = fingerprint_task(task)[ENVIRONMENT].tracer
    assert tracer.endswith(f"jumanji {importlib.metadata.version('jumanji')}")
    assert tracer in next(tmp_path.rglob("fingerprints.json")).read_text()

    history = task.random_episodes
    masks = np.asarray(history.observations)[..., task.actions.mask_start :]
    is_valid = np.take_along_axis(masks, history.steps.action[..., None], -1)[..., 0]
    assert is_valid[np.asarray(history.mask) > 0].all()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("navix:Navix-Empty-5x5", "the nearest names are Navix-Empty-5x5-v0"),
        ("navix:Navix-Empty-16x16-v0", "5,376 entries; expected at most 4,096. Give first_person"),
        ("navix:Navix-Empty-5x5-v0:first_persn=true", "first_person"),
        ("xminigrid:XLand-MiniGrid-R1-9x9", "has no goal without a ruleset"),
        ("xminigrid:XLand-MiniGrid-R1-9x9:benchmark=/tmp/file", "benchmark.*trivial-21k"),
        ("xminigrid:MiniGrid-Empty-5x5:view_size=4", "view_size must be odd, not 4"),
        ("jumanji:Cleaner-v0", "Cleaner is a multi-agent environment"),
        ("jumanji:FlatPack-v0", "8,100 joint actions.*at most 1,024"),
        ("jumanji:Sokoban-v0", "downloads its levels"),
        ("jumanji:Maze-v0:time_limit=5", "give max_steps_in_episode"),
        ("gymnasium:CartPole-v1", "steps in Python.*gymnax:"),
        ("gym:CartPole-v1", "steps in Python.*gymnax:"),
        ("python:gymnasium.envs.classic_control.CartPoleEnv", "steps in Python.*gymnax:"),
    ],
)
def test_unsupported_spec_is_refused(spec, message):
    with pytest.raises(PcmetaError, match=message):
        pcmeta.make_task(spec)


def test_wrapped_gymnasium_env_is_refused():
    with pytest.raises(PcmetaError, match="a Gymnasium environment steps in Python"):
        pcmeta.custom_task(gymnasium.make("CartPole-v1"))


def test_missing_extra_names_the_install_command(monkeypatch, get_cli_error, tmp_path):
    monkeypatch.setitem(sys.modules, "navix", None)
    error = get_cli_error("sweep", "--tasks", "navix:Navix-Empty-5x5-v0", "--out", tmp_path / "run")
    assert "pip install 'pcmeta[navix]'" in error
