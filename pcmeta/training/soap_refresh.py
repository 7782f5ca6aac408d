"""The schedule on which SOAP recomputes its eigenbases, between two updates."""

import jax
import numpy as np
from jaxtyping import Array

from pcmeta.training.soap import refresh_bases
from pcmeta.training.trainer import Trainer, TrainState


def get_refresh_period(trainer: Trainer) -> int | None:
    """Return the number of updates between two refreshes, or None if `trainer` has no refresh."""
    settings = trainer.static_config.settings
    if settings.optimizer != "soap" or not trainer.allows_refresh:
        return None
    return max(settings.refresh // settings.gradient_steps_per_update, 1)


def drop_unused_refresh(trainer: Trainer) -> Trainer:
    """Return `trainer` without the refresh, if training ends before any update would use it.

    The refresh is about a third of the kernels that a training program compiles.
    """
    period = get_refresh_period(trainer)
    is_unused = period is not None and np.max(trainer.total_updates) <= period
    return trainer.replace(allows_refresh=False) if is_unused else trainer


def refresh_if_due(trainer: Trainer, state: TrainState, completed_updates: Array) -> TrainState:
    """Refresh the bases in `state` if `completed_updates` is a multiple of `trainer`'s period."""
    period = get_refresh_period(trainer)
    if period is None:
        return state
    is_due = completed_updates % period == 0
    opt_state = jax.lax.cond(is_due, refresh_bases, lambda unchanged: unchanged, state.opt_state)
    return state._replace(opt_state=opt_state)
