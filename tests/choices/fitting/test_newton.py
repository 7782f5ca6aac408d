"""The batched Newton optimizer, compared with SciPy."""

import numpy as np
import scipy.optimize

from pcmeta.choices.fitting.derivatives import ValueAndDerivatives
from pcmeta.choices.fitting.newton import maximize_batch


def test_newton_solves_bounded_least_squares():
    rng = np.random.default_rng(0)
    matrices, targets = rng.normal(size=(50, 4, 3)) * [1, 10, 0.1], rng.normal(size=(50, 4))

    def evaluate_objective(problems, points):
        selected = matrices[problems]
        residuals = np.matvec(selected, points) - targets[problems]
        return ValueAndDerivatives(
            value=-np.vecdot(residuals, residuals) / 2,
            gradient=-np.vecmat(residuals, selected),
            hessian=-selected.mT @ selected,
        )

    maxima = maximize_batch(evaluate_objective, rng.uniform(size=(50, 3)))
    expected_costs = [
        scipy.optimize.lsq_linear(matrix, target, (0, 1), "bvls").cost
        for matrix, target in zip(matrices, targets, strict=True)
    ]
    np.testing.assert_allclose(-maxima.values, expected_costs, atol=1e-7)
