"""Changes of coordinates for state vectors."""

import os
import subprocess
import sys

import pytest

PRINT_PRINCIPAL_AXES = """
import os, sys

os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])

import jax, numpy as np
from pcmeta.similarity.coordinates import PrincipalCoordinates

states = np.float32(np.random.default_rng(0).normal(size=(40, 500, 16)))
fit = jax.jit(lambda states: PrincipalCoordinates.from_states(states, np.ones((40, 500)), 4))
print(fit(states).axes.tolist())
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs processor affinity")
def test_principal_axes_do_not_depend_on_the_core_count():
    on_one_core, on_all_cores = (
        subprocess.check_output([sys.executable, "-c", PRINT_PRINCIPAL_AXES, max_core_count])
        for max_core_count in ("1", "64")
    )
    assert on_one_core == on_all_cores
