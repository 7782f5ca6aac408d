"""Hyperparameter search, with an equal budget for each task and agent. `api` has `tune`."""
