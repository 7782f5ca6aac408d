"""Limits on the size of a finite POMDP."""

from pcmeta.errors import check_input

MAX_STATES = 10_000
MAX_OBSERVATIONS = 1_000_000
MAX_ROWS = 1_000_000  # of T and of O: actions × states
MAX_ENTRIES = 20_000_000  # of any array; a sparse array counts only its stored entries


def check_entry_count(count: int, description: str, limit: int = MAX_ENTRIES) -> None:
    """Raise `PcmetaError` if `count` exceeds `limit`. `description` says what is counted."""
    check_input(
        count <= limit,
        f"the model is too large: {count:,} {description} is over the limit of {limit:,}",
    )


def check_model_size(action_count: int, state_count: int, observation_count: int) -> None:
    """Raise `PcmetaError` if a model with these counts is too large, however sparse it is."""
    check_entry_count(state_count, "states", MAX_STATES)
    check_entry_count(observation_count, "observations", MAX_OBSERVATIONS)
    check_entry_count(action_count * state_count, "actions × states", MAX_ROWS)


def uses_dense_digest(action_count: int, state_count: int, observation_count: int) -> bool:
    """Return whether `POMDP.digest` hashes the dense arrays of a model with these counts.

    Saved runs identify their model by its digest, so this threshold must not change.
    """
    return action_count * state_count**2 * observation_count <= 20_000_000
