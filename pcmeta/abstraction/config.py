"""Validated settings of feature learning and partition scoring.

The field docstrings are the command line's help text, so this module must not import JAX.
"""

import dataclasses

from pcmeta.config.validation import INT32_MAX, validate_number

DEFAULT_DISCOUNT = 0.9
DEFAULT_TOP_FRACTION = 0.05


def validate_discount(discount: float) -> float:
    """Return `discount` if it lies in (0, 1). Without termination, values are infinite at 1."""
    return validate_number(
        "discount", discount, float, 0, 1, exclusive_minimum=True, exclusive_maximum=True
    )


def validate_top_fraction(top: float) -> float:
    """Return `top`, the fraction of partitions that a transfer study selects, if in (0, 1]."""
    return validate_number("top", top, float, 0, 1, exclusive_minimum=True)


def _validate_count_fields(config: object, *field_names: str) -> None:
    """Convert the named fields of the frozen dataclass `config` to positive integers, in place."""
    for name in field_names:
        count = validate_number(name, getattr(config, name), int, 1, INT32_MAX)
        object.__setattr__(config, name, count)


@dataclasses.dataclass(frozen=True)
class FeatureLearningConfig:
    """Hyperparameters of model-feature learning."""

    features: int = 12
    """Dimension of a feature vector. It must be at least the number of clusters; surplus
    dimensions collapse during training."""
    alpha: float | None = None
    """Weight of the successor-feature loss, with rewards scaled into [-1, 1]. By default 0.01 for
    integer states and 0.001 for observations."""
    steps: int = 4000
    """Number of Adam steps."""
    learning_rate: float | None = None
    """Initial learning rate, with a cosine decay to zero. By default 0.03 for integer states and
    0.01 for observations."""
    batch_size: int = 128
    """Transitions in a minibatch, for observations. Integer states use the whole data set."""

    def __post_init__(self) -> None:
        _validate_count_fields(self, "features", "steps", "batch_size")
        if self.alpha is not None:
            validate_number("alpha", self.alpha, float, 0)
        if self.learning_rate is not None:
            validate_number("learning_rate", self.learning_rate, float, 0, exclusive_minimum=True)


@dataclasses.dataclass(frozen=True)
class PartitionScoringConfig:
    """Settings of a partition's return and reward prediction error."""

    sampled: bool = False
    """Use the paper's Monte Carlo scores: the mean return of sampled episodes, and the absolute
    error along sampled action sequences. By default, the exact expected return and mean squared
    error."""
    horizon: int = 10
    """Number of steps in an episode and in a reward sequence."""
    episodes: int = 20
    """Number of sampled episodes and action sequences."""

    def __post_init__(self) -> None:
        _validate_count_fields(self, "horizon", "episodes")


DEFAULT_LEARNING_CONFIG = FeatureLearningConfig()
DEFAULT_SCORING_CONFIG = PartitionScoringConfig()
