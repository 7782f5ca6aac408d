"""The fixtures of this directory."""

from figure_stubs import saved_figures  # noqa: F401
