"""Finite POMDPs in NumPy: the model, the .POMDP reader and the planners. Imports no JAX.

Terms used throughout the package:

- A *signal* z is everything that the agent observes in one step: the observation, whether the
  episode terminated and, optionally, the reward.
- A *branch* is a pair (action, signal), and an *arrival* is a triple (action, signal, next state).
- An *alpha vector* α holds one policy's return from each state, so that α · b is its return from
  belief b. The maximum over a set of alpha vectors is a lower bound on the optimal value.
- *Costs* and *budgets* are estimates of computation, derived from array sizes, so results do not
  depend on timing. One unit is roughly a nanosecond on one core.
"""
