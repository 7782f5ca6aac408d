"""Column names of the learning curves. Each custom loss adds a column with its own name."""

DIAGNOSTIC_COLUMNS = (
    *("policy_loss", "value_loss", "entropy", "model_loss", "kl"),
    *("gradient_norm", "explained_variance"),
)
# The names that a custom loss must not have.
RESERVED_COLUMNS = (
    *("setting", "task", "agent", "seed", "updates", "env_steps", "status", "horizon", "gamma"),
    *("return", "regret", "score", "sem", "regret_upper", "score_lower", "reference"),
    *("blind_return", "blind_score", "stuck"),
    *("total_return", "episode_length", *DIAGNOSTIC_COLUMNS),
    *("returns", "residual_variance", "target_variance"),  # stored only in checkpoints
)
