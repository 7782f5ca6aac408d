"""The model-feature loss, as a pure function of arrays."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


# Reduced-precision matrix products, such as TF32, would raise the value error to 1e-3.
@jax.default_matmul_precision("highest")
def model_feature_loss(
    features: Float[Array, "*batch features"],
    action: Int[Array, "*batch"],
    reward: Float[Array, "*batch"],
    next_features: Float[Array, "*batch features"],
    reward_weights: Float[Array, "actions features"],
    successor_matrices: Float[Array, "actions features features"],
    discount: float | Array,
    alpha: float | Array,
    *,
    semi_gradient: bool = True,
) -> Float[Array, "*batch"]:
    """Compute Eq. 5 of Lehnert, Littman and Frank for each transition (s, a, r, s′).

    (φ_sᵀw_a − r)² + α‖φ_sᵀ + γφ_s′ᵀF̄ − φ_sᵀF_a‖², where F̄ = mean_a F_a.

    Args:
        features: φ_s.
        action: a, as integers from 0.
        reward: r.
        next_features: φ_s′.
        reward_weights: w, a row for each action.
        successor_matrices: F, a matrix for each action.
        discount: γ.
        alpha: α, the weight of the successor-feature term.
        semi_gradient: Whether to stop the gradient through the target φ_sᵀ + γφ_s′ᵀF̄, as in TD
            learning. If s′ is sampled, the expected loss includes the variance of φ_s′ᵀF̄, which
            biases its minimum. Pass False only if `next_features` is the mean over s′.

    Returns:
        The losses, in the shape of `reward`.
    """
    one_hot_action = jax.nn.one_hot(action, len(reward_weights), dtype=bool)
    # With the features of (s, a) as one_hot(a) ⊗ φ_s, one matrix product covers all actions.
    pair_features = (one_hot_action[..., None] * features[..., None, :]).reshape(*action.shape, -1)
    predicted_reward = pair_features @ reward_weights.ravel()
    successor_features = pair_features @ successor_matrices.reshape(-1, features.shape[-1])
    target = features + discount * next_features @ successor_matrices.mean(0)
    if semi_gradient:
        target = jax.lax.stop_gradient(target)
    successor_error = jnp.sum((target - successor_features) ** 2, -1)
    return (predicted_reward - reward) ** 2 + alpha * successor_error
