"""Fit models of choice to each subject's trials by maximum likelihood, and simulate them.

`model` defines a model, and `built_in_models` lists those of a task. For each one, `fit` builds a
`likelihood` on the trials' `dataset`, and maximizes it by `multi_start` runs of `newton`.
"""
