"""The search for one agent on one task: which candidates train next, and which one wins.

Candidates are sampled in generations, and halved at each rung. The rest of the budget repeats the
best ones on further seeds. The next stage depends only on the recorded returns and the budget.

The entropy coefficient decays over the whole training, so a candidate with a high one has a low
return at the first rungs however well it would end. So a generation is sorted by that coefficient
and divided into pools, and each candidate competes only within its pool.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pcmeta.config.search import MAX_BUDGET, SearchSpace
from pcmeta.config.settings import Settings
from pcmeta.runner.tuning.candidates import RUNGS, Candidate, to_objective
from pcmeta.runner.tuning.sampling import sample_settings
from pcmeta.training.schedules import get_entropy_weight

PRESET_INDEX = 0
POOL_SIZE = 2 ** (len(RUNGS) - 1)  # one candidate of each pool reaches the end of training
_POOL_COST = sum(
    POOL_SIZE / 2**index * (stop - start)
    for index, (start, stop) in enumerate(itertools.pairwise((0, *RUNGS)))
)
_REPEAT_BUDGET_FRACTION = 0.25
_FINALIST_COUNT = 3
# The pools of a generation, if the budget allows. Larger budgets have about _GENERATION_COUNT.
_MIN_POOL_COUNT, _MAX_POOL_COUNT = 4, 16
_GENERATION_COUNT = 4


class Trial(NamedTuple):
    """The training of the candidate at `candidate_index`, after `seed_index` earlier ones."""

    candidate_index: int
    seed_index: int

    @property
    def seed(self) -> int:
        """A seed that no other trial has. It is negative, so no run has it either.

        With one seed for all candidates, the sampler would fit that seed's initial weights.
        """
        return -1 - (self.candidate_index * MAX_BUDGET + self.seed_index)


class Stage(NamedTuple):
    """A batch of `trials`, to be trained up to `fraction` of the updates and then evaluated."""

    trials: list[Trial]
    fraction: float


def get_max_trial_count(budget: int) -> int:
    """Return the number of trials in the first stage of a search with `budget`, its largest."""
    return 1 + POOL_SIZE * _count_new_pools(budget, spent_cost=1, repeat_cost=0)


@dataclasses.dataclass
class Search:
    """The state of the search for one agent on one task.

    Attributes:
        base_settings: The untuned settings, which the candidates override.
        space: The ranges of the searched settings.
        candidates: The candidates so far. The first has the values of `base_settings`.
    """

    base_settings: Settings
    space: SearchSpace
    candidates: list[Candidate] = dataclasses.field(default_factory=list)

    @property
    def cost(self) -> float:
        """The training so far, in multiples of one seed's."""
        return sum(candidate.cost for candidate in self.candidates)

    def plan_stage(self, budget: int) -> Stage | None:
        """Return the next stage, or None if `budget` is spent. This may add candidates."""
        if not self._list_running():
            self._add_generation(budget)
        if running := self._list_running():
            rung = len(self.candidates[running[0]].rung_returns)
            return Stage([Trial(index, 0) for index in running], RUNGS[rung])
        finalists = self._rank_complete()[: min(_FINALIST_COUNT, int(budget - self.cost))]
        trials = [Trial(index, len(self.candidates[index].final_returns)) for index in finalists]
        return Stage(trials, 1.0) if trials else None

    def compute_cost(self, stage: Stage) -> float:
        """Return what recording `stage` will add to `cost`."""
        return sum(
            stage.fraction - (0 if seed_index else self.candidates[index].cost)
            for index, seed_index in stage.trials
        )

    def record_stage(self, stage: Stage, returns: Iterable[float]) -> None:
        """Record the return of each trial of `stage`, and stop the worse half of each pool."""
        for trial, episode_return in zip(stage.trials, returns, strict=True):
            candidate = self.candidates[trial.candidate_index]
            recorded = candidate.repeat_returns if trial.seed_index else candidate.rung_returns
            recorded.append(episode_return)
        running = [self.candidates[index] for index in self._list_running()]
        for pool in {candidate.pool for candidate in running} - {None}:
            members = [candidate for candidate in running if candidate.pool == pool]
            members.sort(key=lambda member: to_objective(member.rung_returns[-1]), reverse=True)
            for candidate in members[len(members) // 2 :]:
                candidate.is_stopped = True

    def select_winner(self) -> int:
        """Return the index of the candidate with the highest mean return. The preset wins ties.

        If any candidate has been repeated, one that has only a single seed must be the preset.
        """
        has_repeats = any(candidate.repeat_returns for candidate in self.candidates)
        return next(
            index
            for index in self._rank_complete()
            if self.candidates[index].repeat_returns or index == PRESET_INDEX or not has_repeats
        )

    def resolve_settings(self, candidate_index: int) -> Settings:
        """Return all settings of the candidate at `candidate_index`."""
        return self._override_settings(self.candidates[candidate_index].settings)

    def _override_settings(self, overrides: Mapping[str, Any]) -> Settings:
        return dataclasses.replace(self.base_settings, **overrides)

    def _list_running(self) -> list[int]:
        return [
            index
            for index, candidate in enumerate(self.candidates)
            if not (candidate.is_complete or candidate.is_stopped)
        ]

    def _rank_complete(self) -> list[int]:
        """Return the indices of the complete candidates, in descending order of mean return."""
        objectives = {
            index: to_objective(candidate.mean_return)
            for index, candidate in enumerate(self.candidates)
            if candidate.is_complete
        }
        return sorted(objectives, key=objectives.__getitem__, reverse=True)

    def _add_generation(self, budget: int) -> None:
        """Sample as many pools as `budget` allows. The first generation includes the preset."""
        repeat_cost = sum(len(candidate.repeat_returns) for candidate in self.candidates)
        spent_cost = self.cost if self.candidates else 1  # the preset's
        pool_count = _count_new_pools(budget, spent_cost, repeat_cost)
        if not pool_count:
            return
        samples = sample_settings(self.space, self.candidates, pool_count * POOL_SIZE)
        if not self.candidates:
            preset_values = {name: getattr(self.base_settings, name) for name in self.space}
            self.candidates.append(Candidate(preset_values))
        for settings in sorted(samples, key=self._get_early_entropy_weight):
            pool = (len(self.candidates) - 1) // POOL_SIZE
            self.candidates.append(Candidate(settings, pool))

    def _get_early_entropy_weight(self, sample: Mapping[str, float]) -> float:
        return float(get_entropy_weight(self._override_settings(sample), RUNGS[0]))


def _count_new_pools(budget: int, spent_cost: float, repeat_cost: int) -> int:
    """Return the pools of the next generation. `spent_cost` includes `repeat_cost`."""
    reserved_cost = max(math.floor(_REPEAT_BUDGET_FRACTION * budget) - repeat_cost, 0)
    affordable_count = int((budget - reserved_cost - spent_cost) // _POOL_COST)
    preferred_count = math.ceil(budget / _POOL_COST / _GENERATION_COUNT)
    return max(min(affordable_count, max(preferred_count, _MIN_POOL_COUNT), _MAX_POOL_COUNT), 0)
