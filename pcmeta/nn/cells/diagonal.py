"""A linear recurrence with fixed complex eigenvalues: the memory of the linear and hybrid cells."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pcmeta.backend import loops
from pcmeta.nn.cells.base import SegmentContext

ComplexState = tuple[Array, Array]  # the real and imaginary parts, each of shape (*batch, size)
_MAX_INTEGRATOR_GAIN = 4  # over a whole episode, for a constant input


class DiagonalRecurrence(NamedTuple):
    """The recurrence m_t = λ m_{t−1} + c u_t, elementwise, with fixed λ and c and real inputs u.

    A quarter of the units are leaky integrators, whose time constants are log-spaced from 2 to 8
    times `time_constant`. The others are damped oscillators, with frequencies that are evenly
    spaced over (0, π). The setting `bank` is the size of the hybrid cell's recurrence.

    Attributes:
        size: The number of complex units.
        time_constant: The number of steps in which an oscillator decays by a factor of e.
        horizon: If given, c is lowered so that an integrator stays within 4 times its inputs over
            this many steps.
    """

    size: int
    time_constant: int
    horizon: int | None = None

    def initialize_state(self, batch_shape: tuple[int, ...]) -> ComplexState:
        """Return a zero state of shape (*batch_shape, size)."""
        zeros = jnp.zeros((*batch_shape, self.size), jnp.float32)
        return zeros, zeros

    def step(self, state: ComplexState, inputs: Array) -> ComplexState:
        """Advance `state` by one step of `inputs`, which have shape (*batch, size)."""
        eigenvalues, gains = self._compute_coefficients()
        lambda_real, lambda_imag = jnp.float32(eigenvalues.real), jnp.float32(eigenvalues.imag)
        real, imag = state
        return (
            lambda_real * real - lambda_imag * imag + gains * inputs,
            lambda_imag * real + lambda_real * imag,
        )

    def unroll(self, inputs: Array, segment: SegmentContext | None) -> ComplexState:
        """Return the state after each step.

        Args:
            inputs: Shape (time, episodes, size).
            segment: The context of segments, whose carry is a state; or None for whole episodes.
        """

        def step(state: ComplexState, scanned: tuple) -> tuple[ComplexState, ComplexState]:
            step_inputs, timestep = scanned
            state = self.step(SegmentContext.reset_at_episode_start(state, timestep), step_inputs)
            return state, state

        initial_state, timestep = segment or (self.initialize_state(inputs.shape[1:-1]), None)
        return loops.scan(step, initial_state, (inputs, timestep))[1]

    def _compute_coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """Return λ and c, with the integrators first."""
        integrator_count = max(self.size // 4, 1)
        oscillator_count = self.size - integrator_count
        time_constants = self.time_constant * np.append(
            np.geomspace(2, 8, integrator_count), np.ones(oscillator_count)
        )
        frequencies = np.pi * (np.arange(oscillator_count) + 0.5) / max(oscillator_count, 1)
        angles = np.append(np.zeros(integrator_count), frequencies)
        # With this c, a sum of `time_constant` independent inputs has the scale of one input.
        gains = np.full(self.size, self.time_constant**-0.5, np.float32)
        if self.horizon:
            summed_step_counts = np.minimum(time_constants[:integrator_count], self.horizon)
            max_gains = _MAX_INTEGRATOR_GAIN / summed_step_counts
            gains[:integrator_count] = np.minimum(gains[:integrator_count], max_gains)
        return np.exp(-1 / time_constants + 1j * angles), gains
