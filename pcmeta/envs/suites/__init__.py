"""Adapters from other JAX environment libraries to gymnax's interface.

Each module has the name of its library, and imports it. The libraries are optional dependencies. A
module defines `list_names()`, and `make_env(name, ...)`, whose keywords are the options of a spec.
"""
