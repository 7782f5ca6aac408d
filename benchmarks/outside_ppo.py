"""An outside baseline: the recurrent PPO of pobax (Tao et al., 2025), on this project's tasks.

It runs in a process of its own, on one core or one GPU. The learner is pobax's, with its published
network. The environment is ours, and like our agents it sees the last action and reward.
"""

import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import jax
import tyro

from pcmeta.cli import run_with_error_handling
from pcmeta.cli.parsing import parse_options
from pcmeta.config.specs import FILE_FAMILY, TaskSpec
from pcmeta.config.validation import INT32_MAX, validate_number
from pcmeta.errors import check_input

_ROOT = Path(__file__).resolve().parents[1]
_REQUIREMENTS = _ROOT / "benchmarks" / "outside-requirements.txt"


@dataclasses.dataclass(frozen=True)
class PobaxSettings:
    """Hyperparameters, by pobax's names. The defaults are its best for T-maze 10.

    They come from its `tmaze_10_ppo_best.py`. The rest are pobax's defaults: rollouts of 128
    steps, 4 epochs of 4 minibatches, clipping at 0.2, and a linearly decaying learning rate.
    """

    total_steps: int = 1_000_000
    hidden_size: int = 32
    num_envs: int = 4
    lr: float = 2.5e-3
    lambda0: float = 0.7  # GAE's λ
    entropy_coeff: float = 0.01
    gamma: float | None = 0.99  # None for the task's own
    normalize_rewards: bool = False


# The best for each file in `pomdps_ppo_best.py` of brownirl/lambda_discrepancy, where pobax's
# authors tuned this learner.
_POMDP_FILE_SETTINGS = PobaxSettings(total_steps=3_000_000, entropy_coeff=0.05, gamma=None)
_SETTINGS_BY_TASK = {
    "4x3.95": dataclasses.replace(_POMDP_FILE_SETTINGS, lr=2.5e-4, lambda0=0.9),
    "cheese.95": dataclasses.replace(_POMDP_FILE_SETTINGS, lambda0=0.9),
    "heavenhell": dataclasses.replace(_POMDP_FILE_SETTINGS, lambda0=0.95),
    "network": dataclasses.replace(_POMDP_FILE_SETTINGS, lambda0=0.9),
    # pobax publishes no best for it. With its default λ, these reach the limit of 500 steps.
    "CartPole-v1": PobaxSettings(lambda0=0.95),
    # `rocksample_11_11_ppo_best.py`, but for its 256 units and 5M steps, which need a GPU.
    "rocksample": PobaxSettings(3_000_000, num_envs=8, entropy_coeff=0.2, normalize_rewards=True),
}
# pobax's default rate and λ. With T-maze 10's, a seed may never learn to reach a far junction.
_LONG_MAZE_SETTINGS = PobaxSettings(lr=2.5e-4, lambda0=0.95)


class PobaxCurve(TypedDict):
    """One seed's training. The lists have an entry for each of 50 equal parts of it."""

    task: str
    seed: int
    settings: dict[str, Any]
    compile_seconds: float  # by `timing.select_clock`, as are `seconds`
    steps: list[int]  # cumulative
    seconds: list[float]  # cumulative, without compilation
    total_return: list[float | None]  # undiscounted, over the episodes that ended in that part


def select_settings(spec: str) -> PobaxSettings:
    """Return the settings for the task `spec`, or the most similar task's if it has none."""
    parsed = TaskSpec.from_string(spec)
    if parsed.family == FILE_FAMILY:
        return _SETTINGS_BY_TASK.get(Path(parsed.source).stem, _POMDP_FILE_SETTINGS)
    if parsed.family == "tmaze" and parsed.options["length"] > 10:
        return _LONG_MAZE_SETTINGS
    return _SETTINGS_BY_TASK.get(parsed.source or parsed.family, PobaxSettings())


def install_packages(directory: Path) -> None:
    """Install pobax into `directory`, which must be new, empty, or filled by this function."""
    record, requirements = directory / "installed-requirements.txt", _REQUIREMENTS.read_text()
    if record.is_file() and record.read_text() == requirements:
        return
    is_empty = not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))
    check_input(
        is_empty or record.is_file(),
        f"{directory} is not empty; expected a new directory for pobax",
    )
    directory.mkdir(parents=True, exist_ok=True)
    record.write_text("")  # marks the directory as ours, even if the installation fails
    options = "--no-deps", "--no-compile", "--upgrade", "--disable-pip-version-check"
    paths = f"--target={directory}", f"--requirement={_REQUIREMENTS}"
    _run_python("could not install pobax", ["-m", "pip", "install", *options, *paths], os.environ)
    record.write_text(requirements)


def train_outside_ppo(
    spec: str, seed: int, install_directory: Path, settings: PobaxSettings | None = None
) -> PobaxCurve:
    """Train the outside PPO on JAX's default device: one GPU, or else one core.

    Args:
        spec: A task, as `make_task` takes it.
        seed: The seed of the initial weights and the episodes.
        install_directory: Where pobax is installed on first use.
        settings: By default `select_settings(spec)`.

    Returns:
        The returns during training, with their cost in steps and seconds. It is plain JSON.
    """
    seed = validate_number("seed", seed, int, 0, INT32_MAX)
    hyperparameters = dataclasses.asdict(settings or select_settings(spec))
    job = {
        "task": spec,
        "seed": seed,
        "settings": hyperparameters,
        "platform": jax.default_backend(),
    }
    install_packages(install_directory)
    paths = filter(
        None, [str(_ROOT), os.environ.get("PYTHONPATH"), str(install_directory.absolute())]
    )
    variables = {"PYTHONPATH": os.pathsep.join(paths), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    arguments = ["-m", "benchmarks.pobax_worker", json.dumps(job)]
    stdout = _run_python(f"the outside PPO failed on {spec}", arguments, os.environ | variables)
    return json.loads(stdout.splitlines()[-1])


def _run_python(error_prefix: str, arguments: list[str], environment: Mapping[str, str]) -> str:
    """Return the interpreter's stdout, or raise `error_prefix` with the last line of stderr."""
    command = [sys.executable, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    cause = process.stderr.strip().rpartition("\n")[-1] or f"exit status {process.returncode}"
    check_input(process.returncode == 0, f"{error_prefix}: {cause}")
    return process.stdout


@dataclasses.dataclass(frozen=True)
class OutsidePPOOptions:
    """Train pobax's recurrent PPO on one task, and print its learning curve as JSON."""

    task: tyro.conf.Positional[str]
    install_directory: Path
    """The directory into which pobax is installed."""
    seed: int = 0


def run_benchmark(args: Sequence[str]) -> None:
    """Run the benchmark with the command-line arguments `args`."""
    options = parse_options(OutsidePPOOptions, args, "python -m benchmarks.outside_ppo")
    print(json.dumps(train_outside_ppo(options.task, options.seed, options.install_directory)))


if __name__ == "__main__":
    run_with_error_handling(run_benchmark, sys.argv[1:])
