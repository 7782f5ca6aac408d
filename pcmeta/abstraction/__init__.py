"""State abstraction: model features, exact bisimulation, and transfer between tasks.

Implements Lehnert, Littman and Frank, "Model-based Knowledge Representations". Equation and figure
numbers in this package refer to that paper.

This file re-exports nothing, so that the command line can import `config` without importing JAX.
"""
