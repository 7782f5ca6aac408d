"""The Bayes reference of the grids with a hidden goal.

Until the goal is found, every reward is the same, so a deterministic policy is a fixed path. From
then on the goal is known, and the optimal policy takes a shortest path to it. Values in this
package are in *hits*: the discounted number of steps that end on the goal.
"""

from pcmeta.bayes.gridworld.reference import GridBayes, can_plan_grid

__all__ = ["GridBayes", "can_plan_grid"]
