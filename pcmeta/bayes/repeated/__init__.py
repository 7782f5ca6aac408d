"""The Bayes references of a `RepeatedEnvironment`, for bandits and for small finite POMDPs."""
