"""Similarity between a learned agent's states and the Bayes agent's, and the claims that use it.

The method is the state machine simulation of Kuo et al., appendix A.4 ("the paper" in this
package). `seed_comparison` runs it for one seed, `agent_comparison` for a batch of seeds, and
`run_comparison` for all of a run's checkpoints.
"""
