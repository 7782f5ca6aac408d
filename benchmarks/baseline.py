"""The baseline that the benchmarks compare with: a straightforward JAX implementation of A2C.

It vectorizes over seeds with `vmap`, runs one loop over updates, and runs the RNN again under
`grad` after each rollout. It shares everything else with pcmeta: the networks, the losses, the
optimizer, and the rollout with its noise sampled in advance.
"""

import functools

import jax
import jax.numpy as jnp
import optax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, ArrayLike

from pcmeta.agents.learned import LearnedAgent
from pcmeta.agents.states import Hidden, RecurrentState
from pcmeta.protocols import TrajectoryBatch
from pcmeta.training.algorithms.a2c import A2C
from pcmeta.training.diagnostics import make_sum_increments
from pcmeta.training.soap import refresh_bases
from pcmeta.training.soap_refresh import get_refresh_period
from pcmeta.training.trainer import TrainState


class PlainAgent(LearnedAgent):
    """A learned agent that is differentiated by plain autodiff through a scan."""

    def unroll(
        self, history: TrajectoryBatch, rollout_states: RecurrentState | None = None
    ) -> Hidden:
        return self.unroll_stepwise(history)


class PlainTrainer(A2C):
    """A2C on a `PlainAgent`."""

    def get_agent(self, state: TrainState) -> PlainAgent:
        return PlainAgent(self.network, state.params, state.scales)


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0, None, None))
def run_plain_updates(
    trainer: PlainTrainer, state: TrainState, start: ArrayLike, stop: ArrayLike
) -> tuple[TrainState, Array]:
    """Run the updates from `start` to `stop` − 1 of one `trainer`, on a `state` stacked over seeds.

    Returns:
        The new states, and each seed's number of environment steps.
    """
    period = get_refresh_period(trainer)
    # A batched `eigh` can deadlock on a CPU, so there the refresh runs one seed at a time.
    refresh = sequential_vmap(refresh_bases) if jax.default_backend() == "cpu" else refresh_bases

    def run_update(index: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
        state, env_steps = carry
        state, info = trainer.update(state, index)
        opt_state = state.opt_state
        if period is not None:
            is_due = (index + 1) % period == 0
            opt_state = jax.lax.cond(is_due, refresh, lambda unchanged: unchanged, opt_state)
        sums = optax.tree.add(state.diagnostic_sums, make_sum_increments(info.diagnostics))
        return state._replace(opt_state=opt_state, diagnostic_sums=sums), env_steps + info.env_steps

    return jax.lax.fori_loop(start, stop, run_update, (state, jnp.uint32(0)))
