"""RockSample: the exact belief, a heuristic policy, and bounds on the optimal return."""

from pcmeta.bayes.rocksample.reference import RockSampleBayes

__all__ = ["RockSampleBayes"]
