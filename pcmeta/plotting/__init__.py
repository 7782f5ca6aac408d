"""Matplotlib figures, drawn from tables, arrays and small records.

This package reads no run and computes no result. A `draw_*` function builds a whole figure and
saves it at `stem`, a path without a suffix. A `plot_*` function draws into existing axes. Lengths
are in inches unless stated otherwise.
"""
