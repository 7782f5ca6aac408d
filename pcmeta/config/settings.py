"""Every hyperparameter, with its help text and valid range, grouped by the component that reads it.

The defaults are only the base to which a preset's tables, in `preset_data/`, are applied. A new
field also needs a migration in `pcmeta.storage.migrations`, which gives its value in older runs.
"""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pcmeta.config.registry import ALGORITHMS, CELLS, OPTIMIZERS
from pcmeta.config.validation import INT32_MAX

_MAX_BATCH_SIZE = 2**17


def _define_number(
    default: float, help_text: str, minimum: float = 0, maximum: float = math.inf
) -> Any:
    metadata = {"help": help_text, "minimum": minimum, "maximum": maximum}
    return dataclasses.field(default=default, metadata=metadata)


def _define_count(default: int, help_text: str, maximum: int = INT32_MAX) -> Any:
    return _define_number(default, help_text, minimum=1, maximum=maximum)


def _define_fraction(default: float, help_text: str) -> Any:
    return _define_number(default, help_text, maximum=1)


def _define_flag(default: bool, help_text: str) -> Any:
    return _define_number(default, help_text, maximum=1)


def _define_choice(choices: Iterable[str], help_text: str) -> Any:
    """Return a field whose default is the first of `choices`."""
    choices = tuple(choices)
    return dataclasses.field(default=choices[0], metadata={"help": help_text, "choices": choices})


@dataclass(frozen=True)
class TrainerSettings:
    """The length of training, the shape of a batch, and the algorithm."""

    steps: int = _define_count(
        200_000_000,
        "Environment steps per seed (total timesteps), rounded up to whole updates.",
        maximum=10**13,
    )
    episodes: int = _define_count(
        16,
        "Batch size: parallel environments (num_envs), each an episode or a lane.",
        maximum=_MAX_BATCH_SIZE,
    )
    segment: int = _define_number(
        0,
        "Rollout length (truncated BPTT) of an auto-resetting lane; 0 collects whole episodes.",
        maximum=2**14,
    )
    siblings: int = _define_count(
        1,
        "Size of a group of episodes with common random numbers and a leave-one-out baseline.",
        maximum=_MAX_BATCH_SIZE,
    )
    algorithm: str = _define_choice(ALGORITHMS, "The policy-gradient algorithm.")
    normalize: bool = _define_flag(
        False, "Normalize observations and rewards by their statistics under the uniform policy."
    )

    def get_rollout_length(self, horizon: int) -> int:
        """Return the length of a batch's time axis, on a task with this `horizon`."""
        return self.segment or horizon

    def count_steps_per_update(self, horizon: int) -> int:
        """Return the environment steps in a batch, on a task with this `horizon`.

        With `segment=0` this is an upper bound, because an episode may terminate early.
        """
        return self.episodes * self.get_rollout_length(horizon)

    def count_updates(self, horizon: int) -> int:
        """Return the number of updates that covers `steps`, on a task with this `horizon`."""
        return -(-self.steps // self.count_steps_per_update(horizon))  # ceiling division


@dataclass(frozen=True)
class NetworkSettings:
    """The recurrent cell, and the initialization of the layers after it."""

    cell: Any = _define_choice(  # noqa: RUF009
        CELLS, "The recurrent cell (sequence model): a built-in one, or python:MODULE.CLASS."
    )
    hidden: int = _define_count(256, "Hidden size: the number of the cell's output features.")
    layer_init: str = _define_choice(
        ("normal", "normc"),
        "Initializer of the layers outside the cell: normal gives a nearly uniform policy; normc "
        "(normalized columns) follows the paper's code.",
    )


@dataclass(frozen=True)
class GatedCellSettings:
    """The recurrent weights of the cells `rnn`, `gru`, `lstm` and `hybrid`."""

    precision: str = _define_choice(
        ("float32", "bfloat16"), "The dtype of the operands of the recurrent matrix products."
    )
    recurrent_gain: float = _define_number(
        1.0, "Gain of the orthogonal initializer of the recurrent weights."
    )


@dataclass(frozen=True)
class HybridSettings:
    """The `hybrid` cell."""

    bank: int = _define_count(
        32, "State size of the hybrid cell's diagonal linear recurrence, in complex units."
    )


@dataclass(frozen=True)
class InputSettings:
    """The initialization of a built-in cell's input layer."""

    input_init: str = _define_choice(
        ("orthogonal", "normal"),
        "Initializer of the cell's input layer: orthogonal weights and zero biases, or normal "
        "weights and biases.",
    )
    input_scale: float = _define_number(
        1.0, "Gain or standard deviation of the input layer's initializer."
    )
    input_spread: float = _define_number(
        1.0, "Ratio of the largest to the smallest of the units' log-spaced input gains.", minimum=1
    )


@dataclass(frozen=True)
class RL2Settings:
    """Variants of RL²."""

    bottleneck: bool = _define_flag(
        False, "Give RL² the predictive agent's latent bottleneck (belief layer) and MLP policy."
    )
    auxiliary: bool = _define_flag(False, "Add the predictive loss to RL² as an auxiliary loss.")


@dataclass(frozen=True)
class PredictiveSettings:
    """Variants of the predictive agent."""

    end_to_end: bool = _define_flag(
        False, "Backpropagate the predictive agent's actor-critic loss into its encoder."
    )


@dataclass(frozen=True)
class BeliefSettings:
    """The latent belief layer."""

    latent: int = _define_count(4, "Latent dimension of the belief.")
    belief: str = _define_choice(
        ("gaussian", "point"),
        "The latent distribution. A point belief is deterministic, and has no KL term.",
    )


@dataclass(frozen=True)
class BeliefPolicySettings:
    """The MLP actor and critic that read the belief."""

    policy_units: int = _define_count(32, "Hidden size of the MLP policy that reads the belief.")
    separate_critic: bool = _define_flag(
        False, "Do not share the MLP policy's hidden layer between the actor and the critic."
    )


@dataclass(frozen=True)
class ModelSettings:
    """The predictive model: its decoders, its loss and its replay buffer."""

    decoder_units: int = _define_count(32, "Hidden size of the reward and observation decoders.")
    decoder_action: str = _define_choice(
        ("input", "output"),
        "How a decoder is conditioned on the action: as an input, or by one output per action.",
    )
    log_variance: float = _define_number(
        0.0, "Initial log-variance of the Gaussian belief.", minimum=-20, maximum=20
    )
    antithetic: bool = _define_flag(
        False, "Sample the belief's noise once per episode, in antithetic pairs of episodes."
    )
    objective: str = _define_choice(
        ("elbo", "successor", "both"),
        "The predictive loss: the negative ELBO, the successor-feature loss, or their sum.",
    )
    kl_weight: float = _define_number(0.01, "Coefficient of the ELBO's KL term (β).")
    prior: str = _define_choice(
        ("previous", "fixed"), "The prior of the KL term: the previous step's belief, or N(0, I)."
    )
    prediction_steps: int = _define_count(
        1, "Prediction horizon of the decoders, in steps.", maximum=32
    )
    successor_weight: float = _define_number(
        0.003, "Coefficient of the successor features' error (α)."
    )
    replay_capacity: int = _define_number(
        100_000,
        "Size of the predictive loss's replay buffer, in episodes; 0 trains on the current batch.",
        maximum=INT32_MAX,
    )
    replay_batch: int = _define_count(
        25, "Episodes sampled from the replay buffer for each gradient step."
    )


@dataclass(frozen=True)
class OptimizerSettings:
    """The optimizer, its learning-rate schedule, and gradient clipping."""

    optimizer: Any = _define_choice(OPTIMIZERS, "The optimizer of all parameters.")  # noqa: RUF009
    learning_rate: float = _define_number(
        5e-5, "Peak learning rate of RL², or of the predictive agent's policy."
    )
    warm_up: float = _define_fraction(
        0.0, "Length of the learning-rate warmup, as a fraction of training."
    )
    final_rate: float = _define_fraction(
        1.0, "End value of the cosine learning-rate decay, as a fraction of the peak."
    )
    momentum: float = _define_number(
        0.9, "Decay rate of the gradient's first moment (beta1).", maximum=0.9999
    )
    square_decay: float = _define_number(
        0.999, "Decay rate of Adam's and SOAP's second moments (beta2).", maximum=0.9999
    )
    refresh: int = _define_count(
        20, "SOAP's preconditioner frequency, in gradient steps; rounded to whole updates."
    )
    widest_basis: int = _define_count(
        INT32_MAX, "SOAP's maximum preconditioner dimension. A larger axis is not preconditioned."
    )
    clip: float = _define_number(
        0.5, "Maximum global norm of the policy's gradient (max_grad_norm); 0 disables clipping."
    )


@dataclass(frozen=True)
class HeadOptimizerSettings:
    """RL²'s head, which needs a learning rate that would destabilize the recurrent cell."""

    head_rate: float = _define_number(1.0, "Learning-rate multiplier of RL²'s actor-critic head.")


@dataclass(frozen=True)
class ModelOptimizerSettings:
    """The predictive agent's second optimizer, which trains all parameters but the policy's."""

    model_learning_rate: float = _define_number(
        7e-5, "Peak learning rate of the predictive agent's encoder and decoders."
    )
    model_clip: float = _define_number(
        0.0, "Maximum global norm of the predictive loss's gradient; 0 disables clipping."
    )


@dataclass(frozen=True)
class ActorCriticSettings:
    """The actor-critic loss and its advantages."""

    entropy_weight: float = _define_number(0.03, "Initial entropy coefficient (ent_coef, β_e).")
    final_entropy: float = _define_fraction(
        1.0, "End value of the entropy coefficient's exponential decay, as a fraction of its start."
    )
    value_weight: float = _define_number(0.05, "Coefficient of the value loss (vf_coef, β_V).")
    halve_value_error: bool = _define_flag(True, "Multiply the value loss by ½.")
    gae_lambda: float = _define_fraction(0.95, "λ of generalized advantage estimation (GAE).")
    center_advantages: bool = _define_flag(
        False, "Subtract the other episodes' mean advantage at each step (leave-one-out baseline)."
    )
    normalize_advantages: bool = _define_flag(
        False, "Divide the advantages by their RMS, and the value loss by the RMS value error."
    )
    first_penalty: float = _define_fraction(
        1.0, "Initial multiplier of negative rewards, which rises linearly to 1."
    )
    penalty_ramp: float = _define_number(
        0.5,
        "Fraction of training after which negative rewards have the multiplier 1.",
        minimum=0.01,
        maximum=1,
    )
    scale_critic: bool = _define_flag(
        False, "Multiply the critic's output by the discounted number of remaining steps."
    )


@dataclass(frozen=True)
class PPOSettings:
    """Proximal policy optimization."""

    epochs: int = _define_count(1, "PPO's epochs over each batch.", maximum=1000)
    minibatches: int = _define_count(
        1, "PPO's minibatches per epoch, each of whole episodes or lanes.", maximum=_MAX_BATCH_SIZE
    )
    clip_ratio: float = _define_number(0.2, "PPO's clip range of the probability ratio (ε).")


# A dataclass collects fields from its last base first, so `--help` lists them from the bottom up.
@dataclass(frozen=True)
class Settings(
    PPOSettings,
    ActorCriticSettings,
    ModelOptimizerSettings,
    HeadOptimizerSettings,
    OptimizerSettings,
    ModelSettings,
    BeliefPolicySettings,
    BeliefSettings,
    PredictiveSettings,
    RL2Settings,
    HybridSettings,
    GatedCellSettings,
    InputSettings,
    NetworkSettings,
    TrainerSettings,
):
    """All hyperparameters of one agent on one task. Each field is also a `pcmeta sweep` flag."""

    @property
    def gradient_steps_per_update(self) -> int:
        """The number of optimizer steps on each batch."""
        return self.epochs * self.minibatches if self.algorithm == "ppo" else 1


def list_setting_names(*groups: type) -> list[str]:
    """Return the field names of `groups`, which are base classes of `Settings`."""
    return [field.name for group in groups for field in dataclasses.fields(group)]


SETTING_FIELDS = {field.name: field for field in dataclasses.fields(Settings)}
# These are traced under `jit`, so changing one reuses the compiled program.
TRACED_SETTINGS = [name for name, field in SETTING_FIELDS.items() if field.type is float]
# Trained parameters are valid only with these, so a warm start copies them from its source run.
ARCHITECTURE_SETTINGS = (
    *("cell", "hidden", "bank", "normalize", "scale_critic", "log_variance"),
    *("decoder_units", "decoder_action", "objective", "prediction_steps"),
    *list_setting_names(RL2Settings, BeliefSettings, BeliefPolicySettings),
)
