"""Suggestions for unknown names, from their spelling and from other RL libraries' synonyms."""

import difflib
from collections.abc import Callable, Collection

# For each option or setting, its names in other libraries. These are never accepted as aliases.
_SYNONYMS = {
    "steps": ("total_timesteps", "timesteps", "total_steps", "num_timesteps", "env_steps"),
    "episodes": ("num_envs", "n_envs", "batch_size", "num_episodes", "lanes"),
    "segment": ("num_steps", "n_steps", "rollout_length", "unroll_length", "bptt_length"),
    "siblings": ("group_size",),
    "algorithm": ("algo", "alg"),
    "normalize": ("normalize_observations", "normalize_obs", "normalize_rewards", "normalize_env"),
    "cell": ("rnn_type", "memory", "architecture"),
    "hidden": ("hidden_size", "hidden_dim", "d_model", "width"),
    "latent": ("latent_size", "latent_dim", "z_dim"),
    "precision": ("dtype",),
    "kl_weight": ("kl_coef", "kl_beta"),
    "replay_capacity": ("buffer_size", "replay_buffer_size"),
    "learning_rate": ("lr", "step_size"),
    "model_learning_rate": ("model_lr", "vae_lr", "lr_vae", "encoder_lr"),
    "warm_up": ("warmup_steps", "warmup_fraction", "warmup_ratio"),
    "final_rate": ("anneal_lr", "lr_schedule", "lr_decay", "end_lr", "min_lr"),
    "momentum": ("beta1", "b1", "adam_beta1"),
    "square_decay": ("beta2", "b2", "adam_beta2"),
    "refresh": ("precondition_frequency", "preconditioner_frequency"),
    "widest_basis": ("max_precond_dim",),
    "clip": ("max_grad_norm", "grad_clip", "clip_grad_norm", "gradient_clipping"),
    "entropy_weight": ("ent_coef", "entropy_coef", "entropy_cost", "entropy_bonus"),
    "value_weight": ("vf_coef", "value_coef", "value_loss_coef", "baseline_cost"),
    "gae_lambda": ("lambda", "lam", "gae"),
    "normalize_advantages": ("norm_adv",),
    "epochs": ("update_epochs", "n_epochs", "num_epochs", "ppo_epochs"),
    "minibatches": ("num_minibatches", "n_minibatches"),
    "clip_ratio": ("clip_coef", "clip_eps", "clip_range", "clip_param"),
    "seeds": ("num_seeds", "n_seeds"),
    "first_seed": ("seed", "random_seed"),
    "tasks": ("env", "envs", "env_id", "env_name", "environment"),
    "out": ("output", "output_dir", "output_directory", "out_dir", "log_dir", "save_dir"),
    "init_from": ("pretrained", "warm_start", "load_from"),
    "curve_points": ("eval_freq", "num_evals"),
    "keep": ("max_to_keep", "num_checkpoints"),
    "budget": ("n_trials", "trials", "num_samples", "max_evals"),
    "space": ("search_space", "param_space"),
    "gamma": ("discount", "discount_factor"),
    "horizon": ("episode_length", "max_episode_steps", "time_limit"),
}
_NAME_BY_SYNONYM = {synonym: name for name, synonyms in _SYNONYMS.items() for synonym in synonyms}
# Other libraries have these as hyperparameters, whereas here they belong to the task.
_TASK_OPTION_EXAMPLES = {"gamma": "bernoulli:gamma=0.9", "horizon": "bernoulli:horizon=20"}
_MIN_SIMILARITY = 0.72  # difflib's ratio; one wrong letter in four gives 0.75


def format_suggestion(
    name: str, valid_names: Collection[str], format_name: Callable[[str], str] = repr
) -> str | None:
    """Return a hint for the unknown `name`, such as "did you mean 'learning_rate'?".

    Args:
        name: What the user typed, with hyphens or underscores.
        valid_names: The names that are accepted in its position.
        format_name: Formats the suggested name, for example as a command-line flag.

    Returns:
        The hint, or None if no valid name is a synonym of `name` or is spelled similarly.
    """
    normalized = name.lower().replace("-", "_")
    standard_name = _NAME_BY_SYNONYM.get(normalized, normalized)
    if standard_name in _TASK_OPTION_EXAMPLES and standard_name not in valid_names:
        example = _TASK_OPTION_EXAMPLES[standard_name]
        return f"{standard_name} is an option of the task spec, as in {example}"
    candidates = {
        synonym: target for synonym, target in _NAME_BY_SYNONYM.items() if target in valid_names
    }
    candidates |= {valid_name.lower(): valid_name for valid_name in valid_names}
    matches = difflib.get_close_matches(normalized, candidates, n=1, cutoff=_MIN_SIMILARITY)
    return f"did you mean {format_name(candidates[matches[0]])}?" if matches else None


def format_unknown_name(category: str, name: object, valid_names: Collection[str]) -> str:
    """Return the error message for an unknown name, with a suggestion or else all valid names.

    Args:
        category: What the name denotes, such as "setting" or "task".
        name: What the user gave.
        valid_names: The names that are accepted in its position.

    Returns:
        For example, "unknown setting 'lr'; did you mean 'learning_rate'?".
    """
    hint = format_suggestion(name, valid_names) if isinstance(name, str) else None
    return f"unknown {category} {name!r}; {hint or 'choose from ' + ', '.join(valid_names)}"
