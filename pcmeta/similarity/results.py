"""The records that identify and hold the comparisons of a run."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from pcmeta.storage.runs import Stage

STAGES: tuple[Stage, ...] = ("untrained", "trained")
# The agent name of the floor: the Bayes agent, compared with a scrambled copy of itself.
FLOOR_AGENT = "scrambled_bayes"
# The histories on which intermediate checkpoints are compared. The Bayes agent's own may have so
# few distinct episodes that a mapper memorises them.
TRACKED_HISTORIES = "exploring"


class ComparisonKey(NamedTuple):
    """Identifies one comparison in a run. The field names are columns of the tables.

    Attributes:
        task: The task's name.
        agent: The agent's name, or FLOOR_AGENT.
        stage: One of STAGES, or the update count of a checkpoint between them.
        state: The name of the agent's view, or `pca`.
        reference: The policy that generated the histories: `bayes` or `exploring`.
    """

    task: str
    agent: str
    stage: str | int
    state: str
    reference: str

    @property
    def analyses(self) -> set[str]:
        """The analyses that need this comparison, among `paper`, `controls` and `training`."""
        has_paper_state = self.state == "paper"
        is_tracked = self.reference == TRACKED_HISTORIES and self.agent != FLOOR_AGENT
        is_needed = {
            "paper": has_paper_state and self.reference == "bayes",
            "controls": self.stage in STAGES,
            "training": has_paper_state and is_tracked,
        }
        return {analysis for analysis in is_needed if is_needed[analysis]}


class ComparisonResults(NamedTuple):
    """The comparisons of a run.

    Attributes:
        table: The measures at STAGES, with a row per key, seed and direction.
        floor: The same for FLOOR_AGENT, without the columns `agent`, `stage` and `state`.
        intermediate: The same for the checkpoints between STAGES.
        state_samples: One seed's `CandidateResult.state_samples` for each key, with the seed's
            number under `seed`. They are empty unless the `paper` analysis needs the key.
        agents_with_belief: The agents whose `paper` view is a belief, and not a hidden layer.
    """

    table: pd.DataFrame
    floor: pd.DataFrame
    intermediate: pd.DataFrame
    state_samples: dict[ComparisonKey, dict[str, np.ndarray]]
    agents_with_belief: set[str]
