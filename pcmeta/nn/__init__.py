"""Flax layers, recurrent cells and loss functions, independent of agents and tasks."""
