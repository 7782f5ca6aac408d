"""Analyses of the recorded choices of people and animals.

`trials` reads and validates their files. `replay` unrolls agents on the trials, `fitting` fits
models of choice to them, and `neural_activity` compares agents' states with recorded neurons.
"""
