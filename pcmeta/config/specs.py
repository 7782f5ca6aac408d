"""Task specs, such as `bernoulli:horizon=17,gamma=0.9`, and the options of each task family."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from pcmeta.config.suggestions import format_unknown_name
from pcmeta.config.validation import validate_choice, validate_number
from pcmeta.errors import PcmetaError, check_input

MAX_HORIZON = 3000
MAX_EPISODE_COUNT = 100


class TaskOption(NamedTuple):
    """The definition of one option of a task family.

    Attributes:
        default: The default value, or None if the model file or the environment supplies it.
        value_type: `int`, `float` or `str`.
        allowed: The minimum and the maximum of a number, or the choices of a string.
        omit_default_from_identity: Whether the task's identity omits the option at its default.
            An option that is newer than saved runs needs this, so that those still match.
    """

    default: Any
    value_type: type
    allowed: tuple
    omit_default_from_identity: bool = False

    def parse_value(self, name: str, text: str) -> Any:
        """Convert `text` to a valid value, or raise `PcmetaError` for the parameter `name`."""
        if self.value_type is str:
            return validate_choice(name, text, self.allowed)
        value: Any = text
        with contextlib.suppress(ValueError):  # `validate_number` reports it
            value = self.value_type(text)
        return validate_number(name, value, self.value_type, *self.allowed)


class TaskFamily(NamedTuple):
    """A parametrized set of tasks.

    Attributes:
        summary: Its description in `pcmeta tasks`.
        options: The options that pcmeta defines, by name.
        accepts_env_options: Whether any other option is passed on to the environment.
    """

    summary: str
    options: dict[str, TaskOption]
    accepts_env_options: bool = False


def _define_horizon_and_gamma(
    horizon: int | None, max_horizon: int, gamma: float | None = 0.95
) -> dict[str, TaskOption]:
    return {
        "horizon": TaskOption(horizon, int, (1, max_horizon)),
        "gamma": TaskOption(gamma, float, (0, 1)),
    }


def _define_probability(default: float) -> TaskOption:
    return TaskOption(default, float, (0, 1))


def _define_positive_number(default: float) -> TaskOption:
    return TaskOption(default, float, (0.01, 1000))


def _define_grid_options(size: int, min_size: int, episode_length: int) -> dict[str, TaskOption]:
    return {
        **_define_horizon_and_gamma(None, MAX_HORIZON),
        "size": TaskOption(size, int, (min_size, 15)),
        "episode_length": TaskOption(episode_length, int, (1, MAX_HORIZON)),
        "episode_count": TaskOption(4, int, (1, MAX_EPISODE_COUNT)),
    }


_MAX_CARDS = 520
_DYNAMIC_VARIANTS = ("symmetric", "asymmetric_reward", "asymmetric_transition")
_EXTERNAL_ENV_OPTIONS = {
    **_define_horizon_and_gamma(None, MAX_HORIZON),
    "bootstrap": TaskOption("false", str, ("false", "true")),
}

# Each family is implemented by the module of the same name in `pcmeta.tasks.built_in`.
BUILT_IN_FAMILIES = {
    "bernoulli": TaskFamily(
        "a Bernoulli bandit whose reward probabilities are drawn from Beta(alpha, beta)",
        {
            **_define_horizon_and_gamma(40, 1000),
            "arms": TaskOption(2, int, (2, 100)),
            "alpha": _define_positive_number(1.0),
            "beta": _define_positive_number(1.0),
        },
    ),
    "oracle": TaskFamily(
        "an 11-armed bandit in which the small reward of one arm identifies the best arm",
        _define_horizon_and_gamma(6, 1000),
    ),
    "tiger": TaskFamily(
        "the Tiger POMDP: listen for a tiger, then open a door",
        {
            **_define_horizon_and_gamma(20, MAX_HORIZON),
            "accuracy": _define_probability(0.8),
            "stay": _define_probability(1.0),
        },
    ),
    "dynamic": TaskFamily(
        "a restless bandit whose 2 arms switch between a low and a high state",
        {
            **_define_horizon_and_gamma(300, MAX_HORIZON),
            "variant": TaskOption(_DYNAMIC_VARIANTS[0], str, _DYNAMIC_VARIANTS),
            "stay": TaskOption(0.9, float, (0, 1), omit_default_from_identity=True),
        },
    ),
    "cart": TaskFamily(
        "drive to a hidden goal, with continuous actions", _define_horizon_and_gamma(30, 500)
    ),
    "tmaze": TaskFamily(
        "a T-maze: remember a cue along a corridor, then turn to the cued side",
        {
            **_define_horizon_and_gamma(1000, MAX_HORIZON, gamma=0.99),
            "length": TaskOption(10, int, (0, 1000)),
        },
    ),
    "repeat_previous": TaskFamily(
        "output the suit of the card that was observed k steps ago",
        {
            **_define_horizon_and_gamma(None, _MAX_CARDS, gamma=1.0),
            "cards": TaskOption(104, int, (4, _MAX_CARDS)),
            "k": TaskOption(32, int, (0, 256)),
        },
    ),
    "count_recall": TaskFamily(
        "output how many of the earlier cards had the queried colour",
        {
            **_define_horizon_and_gamma(None, _MAX_CARDS, gamma=1.0),
            "cards": TaskOption(52, int, (2, _MAX_CARDS)),
        },
    ),
    "rocksample": TaskFamily(
        "RockSample: find the good rocks with a noisy sensor, sample them, and exit",
        {
            **_define_horizon_and_gamma(1000, MAX_HORIZON, gamma=0.99),
            "size": TaskOption(7, int, (2, 20)),
            "rocks": TaskOption(8, int, (1, 20)),
        },
    ),
    "reversal": TaskFamily(
        "reversal learning: 2 arms with reward probabilities p and 1 - p, which swap at random",
        {
            **_define_horizon_and_gamma(100, 10_000),
            "p": _define_probability(0.8),
            "switch": _define_probability(0.03),
        },
    ),
    "two_step": TaskFamily(
        "the two-step task: 2 actions lead to 2 states, whose reward probabilities swap at random",
        {
            **_define_horizon_and_gamma(100, 10_000),
            "p": _define_probability(0.9),
            "switch": _define_probability(0.025),
            "common": _define_probability(0.8),
        },
    ),
    "gaussian": TaskFamily(
        "a 2-armed Gaussian bandit whose mean rewards are drawn from N(mean, prior^2)",
        {
            **_define_horizon_and_gamma(10, 100),
            "prior": _define_positive_number(10.0),
            "noise": _define_positive_number(10**0.5),
            "mean": TaskOption(0.0, float, (-10_000, 10_000), omit_default_from_identity=True),
        },
    ),
    "gridworld": TaskFamily(
        "VariBAD's gridworld: find a hidden goal from a corner, and return to it in later episodes",
        _define_grid_options(size=5, min_size=3, episode_length=15),
    ),
    "dark_room": TaskFamily(
        "Dark Room: find a hidden goal from the centre, and return to it in later episodes",
        _define_grid_options(size=9, min_size=2, episode_length=20),
    ),
}
FILE_FAMILY = "FILE.POMDP"
GYMNAX_FAMILY = "gymnax:NAME"
PYTHON_FAMILY = "python:MODULE.NAME"
# Each library is an optional extra, with an adapter of the same name in `pcmeta.envs.suites`.
SUITE_FAMILIES = {
    f"{library}:NAME": TaskFamily(
        f"an environment of {title}; needs pcmeta[{library}]",
        _EXTERNAL_ENV_OPTIONS,
        accepts_env_options=True,
    )
    for library, title in {
        "xminigrid": "XLand-MiniGrid",
        "navix": "NAVIX",
        "jumanji": "Jumanji",
    }.items()
}
GYMNASIUM_REFUSAL = (
    "a Gymnasium environment steps in Python, but pcmeta compiles the environment into its "
    "training program with JAX. Use a gymnax:, xminigrid:, navix: or jumanji: spec, or port the "
    "environment to gymnax"
)
# The option of every family that does not define its own. It repeats the task.
REPETITION_OPTIONS = {"episode_count": TaskOption(1, int, (1, MAX_EPISODE_COUNT))}
TASK_FAMILIES = BUILT_IN_FAMILIES | {
    FILE_FAMILY: TaskFamily(
        "a model in Cassandra's format", _define_horizon_and_gamma(None, MAX_HORIZON, gamma=None)
    ),
    GYMNAX_FAMILY: TaskFamily(
        "an environment that is registered with gymnax",
        _EXTERNAL_ENV_OPTIONS,
        accepts_env_options=True,
    ),
    **SUITE_FAMILIES,
    PYTHON_FAMILY: TaskFamily(
        "a custom environment or task, by import path",
        _EXTERNAL_ENV_OPTIONS,
        accepts_env_options=True,
    ),
}
# The first pattern that matches a spec gives its family.
_SPEC_PATTERNS = {
    GYMNAX_FAMILY: r"gymnax:(?P<source>[^:,]+)(?:[:,](?P<options>.*))?",
    **{
        family: rf"{family.removesuffix('NAME')}(?P<source>[^:,]+)(?:[:,](?P<options>.*))?"
        for family in SUITE_FAMILIES
    },
    PYTHON_FAMILY: r"python:(?P<source>[^:,]+)(?:[:,](?P<options>.*))?",
    FILE_FAMILY: r"(?P<source>.+\.(?i:pomdp))(?::(?P<options>.*))?",
    **{name: rf"{name}(?P<source>)(?::(?P<options>.*))?" for name in BUILT_IN_FAMILIES},
}
_COMMA_OUTSIDE_BRACKETS = r",(?![^(\[]*[)\]])"


def split_options(spec: str, option_text: str) -> dict[str, str]:
    """Split the options of a task or agent spec.

    Args:
        spec: The whole spec, for the error message.
        option_text: Its options, such as `size=4,shape=(2,3)`.

    Returns:
        The unparsed value of each option, by name.

    Raises:
        PcmetaError: If an option is given twice.
    """
    options: dict[str, str] = {}
    for option in filter(str.strip, re.split(_COMMA_OUTSIDE_BRACKETS, option_text)):
        key, _, value = map(str.strip, option.partition("="))
        check_input(key not in options, f"{spec}: {key} is given twice")
        options[key] = value
    return options


@dataclass(frozen=True)
class TaskSpec:
    """A parsed task spec.

    Attributes:
        name: The spec as the user wrote it.
        family: A key of `TASK_FAMILIES`.
        source: The file path, gymnax name or import path. Empty for a built-in task.
        given_options: The validated values of the family's options that the spec sets.
        env_options: The unparsed options that are passed on to the environment.
        episode_count: How often the task is repeated. It is 1 if the family has its own option of
            that name, and for a `python:` spec, which keeps that option in `env_options`.
    """

    name: str
    family: str
    source: str
    given_options: dict[str, Any]
    env_options: dict[str, str]
    episode_count: int = 1

    @classmethod
    def from_string(cls, text: str) -> Self:
        """Parse the spec `text`, without reading a file or importing a module.

        Raises:
            PcmetaError: If the family, an option or a value is invalid.
        """
        name = text.strip()
        family, match = _match_family(name)
        family_options = TASK_FAMILIES[family].options
        # A user's environment may define `episode_count`, which only its loader can find out.
        has_own_episodes = "episode_count" in family_options or family == PYTHON_FAMILY
        definitions = family_options if has_own_episodes else family_options | REPETITION_OPTIONS
        texts = split_options(name, match["options"] or "")
        env_options = {key: value for key, value in texts.items() if key not in definitions}
        if env_options and not TASK_FAMILIES[family].accepts_env_options:
            unknown_key = next(iter(env_options))
            raise PcmetaError(f"{name}: {format_unknown_name('option', unknown_key, definitions)}")
        given_options = {
            key: definitions[key].parse_value(f"{name}: {key}", value)
            for key, value in texts.items()
            if key in definitions
        }
        episode_count = 1 if has_own_episodes else given_options.pop("episode_count", 1)
        return cls(name, family, match["source"], given_options, env_options, episode_count)

    def format_with_options(self, changes: Mapping[str, Any]) -> str:
        """Return the text of this spec, with `changes` added to its options or replacing them."""
        schemes = {FILE_FAMILY: "", GYMNAX_FAMILY: "gymnax:", PYTHON_FAMILY: "python:"}
        schemes |= {family: family.removesuffix("NAME") for family in SUITE_FAMILIES}
        prefix = schemes.get(self.family, self.family) + self.source
        repetition = {"episode_count": self.episode_count} if self.episode_count > 1 else {}
        options = self.given_options | self.env_options | repetition | dict(changes)
        return f"{prefix}:" + ",".join(f"{key}={value}" for key, value in options.items())

    @property
    def options(self) -> dict[str, Any]:
        """All of the family's options, with defaults for those that the spec does not set."""
        definitions = TASK_FAMILIES[self.family].options
        return {key: option.default for key, option in definitions.items()} | self.given_options


def _match_family(spec: str) -> tuple[str, re.Match[str]]:
    """Return the family of `spec`, and the match of that family's pattern."""
    for family, pattern in _SPEC_PATTERNS.items():
        if match := re.fullmatch(pattern, spec):
            return family, match
    check_input(
        not re.search(r"\.pomdpx(:|$)", spec, re.IGNORECASE),
        f"{spec}: POMDPX files cannot be read; save the model in Cassandra's .POMDP format",
    )
    family = spec.partition(":")[0] or spec
    check_input(family.lower() not in ("gym", "gymnasium"), f"{spec}: {GYMNASIUM_REFUSAL}")
    raise PcmetaError(format_unknown_name("task", family, TASK_FAMILIES))
