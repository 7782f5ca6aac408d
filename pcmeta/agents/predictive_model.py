"""The predictive losses that train a belief: the ELBO, and the successor feature loss."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from pcmeta.abstraction.loss import model_feature_loss
from pcmeta.backend.prng import sample_antithetic_normal, sample_normal
from pcmeta.config.settings import ModelSettings, Settings
from pcmeta.envs.actions import ActionSpace, DiscreteActions
from pcmeta.envs.base import Environment
from pcmeta.errors import check_input
from pcmeta.nn import losses
from pcmeta.nn.layers import Decoder, LayerInitializer
from pcmeta.nn.losses import LatentArray, StepArray
from pcmeta.protocols import RolloutSegments, TrajectoryBatch


class ModelLoss(NamedTuple):
    """The model's loss at each step, with axes (time, episode).

    Attributes:
        total: The loss to minimize.
        kl: Its KL term, before weighting.
    """

    total: StepArray
    kl: StepArray


class PredictiveModel(nn.Module):
    """Predicts r_t and o_{t+1} from a belief over a latent m_t.

    Flax creates parameters only for the decoders that the settings cause to be called.

    Attributes:
        actions: The action space.
        observation_size: The length of an observation.
        binary_rewards: Whether rewards have a Bernoulli likelihood, and not a Gaussian one.
        gamma: The discount of the successor features.
        is_gaussian: Whether the belief has a variance, and is not only a point.
        decoder_units: The width of each decoder's hidden layer.
        latent_size: The length of m_t.
        has_output_per_action: Whether the reward and observation decoders have an output for each
            action, and do not take the action as an input.
        has_successor_features: Whether the objective includes the successor feature loss.
        initializer: The initializer of the decoders.
    """

    actions: ActionSpace
    observation_size: int
    binary_rewards: bool
    gamma: float
    is_gaussian: bool
    decoder_units: int
    latent_size: int
    has_output_per_action: bool
    has_successor_features: bool
    initializer: LayerInitializer

    @classmethod
    def from_settings(
        cls,
        settings: Settings,
        env: Environment,
        gamma: float,
        is_gaussian: bool,
        initializer: LayerInitializer,
    ) -> Self:
        """Build the model that `settings` describe for `env`. See the class for the rest.

        Raises:
            PcmetaError: If the objective has successor features, and the actions are continuous.
        """
        is_discrete = isinstance(env.actions, DiscreteActions)
        has_successor_features = settings.objective != "elbo"
        check_input(
            is_discrete or not has_successor_features,
            f"objective={settings.objective} needs discrete actions, but the task's are continuous",
        )
        return cls(
            actions=env.actions,
            observation_size=env.observation_size,
            binary_rewards=env.binary_rewards,
            gamma=gamma,
            is_gaussian=is_gaussian,
            decoder_units=settings.decoder_units,
            latent_size=settings.latent,
            has_output_per_action=settings.decoder_action == "output" and is_discrete,
            has_successor_features=has_successor_features,
            initializer=initializer,
        )

    def setup(self) -> None:
        units, per_action = self.decoder_units, self.has_output_per_action
        self.reward_decoder = Decoder(units, 1, per_action, self.initializer)
        self.observation_decoder = Decoder(
            units, self.observation_size, per_action, self.initializer
        )
        self.dynamics = Decoder(units, self.latent_size, False, self.initializer)
        if self.has_successor_features:
            self.successor = self.param("successor", lambda key: self._init_successor_params())

    def __call__(
        self,
        belief: Sequence[LatentArray],
        history: TrajectoryBatch,
        key: PRNGKeyArray,
        settings: ModelSettings,
    ) -> ModelLoss:
        """Compute the negative ELBO, the successor feature loss, or their sum.

        The ELBO (the paper's Eq. 2) uses one reparameterized sample for each step. The successor
        feature loss (Eq. 5) uses the belief's mean.

        Args:
            belief: The mean and, if the belief is Gaussian, the log-variance. Each has the shape
                (time, episode, latent).
            history: The normalized episodes or segments.
            key: The PRNG key of the latent samples.
            settings: The objective and its coefficients.
        """
        loss = jnp.zeros_like(history.mask)
        if self.is_gaussian:
            mean, log_variance = belief
            log_variance += settings.log_variance
            sample_noise = sample_antithetic_normal if settings.antithetic else sample_normal
            noise = sample_noise(key, mean.shape)
            latent = mean + jnp.exp(log_variance / 2) * noise
            kl = self._compute_kl(mean, log_variance, history, settings.prior)
        else:
            latent = mean = belief[0]
            kl = jnp.zeros_like(loss)
        if settings.objective != "successor":
            log_likelihood = self._compute_log_likelihood(
                latent, history, settings.prediction_steps
            )
            loss += losses.compute_negative_elbo(log_likelihood, kl, settings.kl_weight)
        if settings.objective != "elbo":
            loss += self._compute_successor_loss(mean, history, settings.successor_weight)
        return ModelLoss(loss, kl)

    def _compute_kl(
        self, mean: LatentArray, log_variance: LatentArray, history: TrajectoryBatch, prior: str
    ) -> StepArray:
        if prior == "fixed":
            return losses.compute_kl_to_standard_normal(mean, log_variance)
        if isinstance(history, RolloutSegments):
            return losses.compute_kl_to_previous(mean, log_variance, history.clock)
        return losses.compute_kl_to_previous(mean, log_variance)

    def _compute_log_likelihood(
        self, latent: LatentArray, history: TrajectoryBatch, prediction_steps: int
    ) -> StepArray:
        """Average log p(r_{t+j}, o_{t+j+1} | m_t, a_t..a_{t+j}) over j < `prediction_steps`.

        Each term is assigned to step t + j. The latent is rolled forward by the actions alone.
        """
        actions, rewards, observations = history.steps
        actions, total = self.actions.encode_action(actions), jnp.zeros_like(rewards)
        offset_count = min(prediction_steps, len(rewards))
        for offset in range(offset_count):
            if offset:
                latent = latent[:-1] + self.dynamics(latent[:-1], actions[offset - 1 : -1])
            prediction = self.reward_decoder(latent, actions[offset:])
            term = losses.compute_log_likelihood(
                prediction, rewards[offset:, :, None], self.binary_rewards
            )
            if self.observation_size:
                prediction = self.observation_decoder(latent, actions[offset:])
                term += losses.compute_log_likelihood(
                    prediction, observations[offset:], binary=False
                )
            if offset:  # drop the predictions that cross into a lane's next episode
                term *= history.clock[offset:] >= offset
            total += jnp.pad(term, [(offset, 0), (0, 0)])
        return total / offset_count

    def _compute_successor_loss(
        self, mean: LatentArray, history: TrajectoryBatch, alpha: float
    ) -> StepArray:
        """Compute the loss of the features (`mean`, 1), which are zero after an episode's end."""
        features = jnp.concatenate([mean, jnp.ones_like(mean[..., :1])], -1)
        continues = history.mask[1:] * (history.clock[1:] > 0)
        next_features = jnp.pad(features[1:] * continues[..., None], [(0, 1), (0, 0), (0, 0)])
        size = features.shape[-1]
        loss = model_feature_loss(
            features,
            history.steps.action,
            history.steps.reward,
            next_features,
            self.successor["rewards"],
            self.successor["matrices"].reshape(-1, size, size),
            self.gamma,
            alpha,
            semi_gradient=False,  # with a fixed target, a learned recurrent state does not converge
        )
        if isinstance(history, RolloutSegments):
            # After a segment's last step, the next features are known only if the episode ended.
            return loss.at[-1].multiply(history.is_last[-1])
        return loss

    def _init_successor_params(self) -> dict[str, Array]:
        feature_count, action_count = self.latent_size + 1, self.actions.head_size
        return {
            "rewards": jnp.zeros((action_count, feature_count)),
            "matrices": jnp.tile(jnp.eye(feature_count), (action_count, 1)),
        }
