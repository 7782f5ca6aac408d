"""The table of all candidates, candidates.csv."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from pcmeta.runner.request import ConditionKey
from pcmeta.runner.tuning.candidates import RUNGS, Candidate
from pcmeta.runner.tuning.search import PRESET_INDEX, Search

# The column of the return at each rung, with that rung's fraction of training.
RUNG_COLUMNS = {f"return_at_{100 * fraction:.0f}": fraction for fraction in RUNGS}


def build_candidate_table(searches: Mapping[ConditionKey, Search]) -> pd.DataFrame:
    """Return a row for each candidate of each of the finished `searches`."""
    rows = []
    for key, search in searches.items():
        winner_index = search.select_winner()
        for index, candidate in enumerate(search.candidates):
            rung_returns = itertools.zip_longest(
                RUNG_COLUMNS, candidate.rung_returns, fillvalue=math.nan
            )
            row: dict[Any, Any] = {
                **key._asdict(),
                "candidate": index,
                "is_preset": index == PRESET_INDEX,
                "is_winner": index == winner_index,
                "status": _get_status(candidate),
                "cost": candidate.cost,
                "seeds": len(candidate.final_returns),
                "return": candidate.mean_return,
            }
            rows.append(row | dict(rung_returns) | candidate.settings)
    return pd.DataFrame(rows)


def _get_status(candidate: Candidate) -> str:
    if any(map(math.isnan, candidate.rung_returns + candidate.repeat_returns)):
        return "diverged"
    return "stopped" if candidate.is_stopped else "complete"
