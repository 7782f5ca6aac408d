"""Agents: the learned agent and its network, the Bayes-optimal agent, and the random agent."""
