"""Meta-RL agents, trained many seeds at once and measured against Bayes-optimal ones."""

import os

import lazy_loader

from pcmeta.version import __version__ as __version__

# JAX would take three quarters of every GPU as it starts. It reads this then, not on import.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# The exports are listed in __init__.pyi. They load on first use: importing JAX takes seconds, and
# `pcmeta --help` does not need it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
