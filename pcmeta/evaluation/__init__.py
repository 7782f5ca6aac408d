"""Evaluation of trained agents: returns, regret, generalization, hidden states and probes."""
