"""Plans the searches of a request, and reads and writes their manifest, search.json.

The subdirectory `base` is a run with no checkpoints. It holds the untuned settings and the
fingerprints of the user's code, so a resumed search is checked for changes as a resumed sweep is.
"""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from pcmeta.config.run_config import Condition
from pcmeta.config.search import DEFAULT_BUDGET, SearchRange, SearchSpace, make_default_space
from pcmeta.errors import check_input
from pcmeta.runner import sweeps, writing
from pcmeta.runner.planning import PlannedRun
from pcmeta.runner.request import ConditionKey
from pcmeta.runner.tuning.candidates import Candidate
from pcmeta.runner.tuning.request import TuneRequest
from pcmeta.runner.tuning.search import Search
from pcmeta.runner.warm_start import WarmStartRun
from pcmeta.storage import directories
from pcmeta.storage.growth import commit_growth
from pcmeta.storage.manifests import SEARCH_MANIFEST, read_manifest

_BASE_DIRECTORY = "base"


@dataclasses.dataclass(frozen=True)
class PlannedSearch:
    """The directory of a search, as it will be once a request is fulfilled.

    Attributes:
        path: The directory.
        base: The untuned run, with the request's tasks and agents loaded.
        budget: The cost of each search, in multiples of one seed's training.
        searches: The search for each condition of `base`.
        manifest_bytes: The result of `read_manifest_bytes` that the plan is based on.
    """

    path: Path
    base: PlannedRun
    budget: int
    searches: dict[ConditionKey, Search]
    manifest_bytes: bytes | None

    def get_condition(self, key: ConditionKey) -> Condition:
        """Return the untuned condition of the search at `key`."""
        condition = self.base.config.find_condition(*key)
        assert condition is not None
        return condition

    def lock_and_save(self, locks: contextlib.ExitStack) -> None:
        """Lock the directory until `locks` closes, and save the manifest and the untuned run."""
        manifest_path = self.path / SEARCH_MANIFEST
        locks.enter_context(directories.lock_directory(manifest_path, self.manifest_bytes))
        self.save_manifest()
        writing.lock_and_save_plan(locks, self.base)
        commit_growth(self.base.path)

    def save_manifest(self) -> None:
        """Write the budget, and the space and the candidates of each search that has started."""
        searches = [
            {
                **key._asdict(),
                "space": search.space,
                "candidates": [candidate.to_dict() for candidate in search.candidates],
            }
            for key, search in self.searches.items()
            if search.candidates
        ]
        content = {"budget": self.budget, "searches": searches}
        directories.write_manifest(self.path / SEARCH_MANIFEST, content)


class _SavedSearch(NamedTuple):
    space: SearchSpace
    candidates: list[Candidate]


class _SearchManifest(NamedTuple):
    budget: int
    searches: dict[ConditionKey, _SavedSearch]


def plan_search(request: TuneRequest, warm_start: WarmStartRun | None) -> PlannedSearch:
    """Plan a new search, or the resumption or extension of a saved one. Nothing is written.

    Raises:
        PcmetaError: If an agent has nothing to search, or the request would change a saved search.
    """
    path = request.output_directory
    manifest_bytes = directories.read_manifest_bytes(path / SEARCH_MANIFEST)
    saved = _SearchManifest(DEFAULT_BUDGET, {})
    if manifest_bytes is not None:
        saved = read_manifest(path / SEARCH_MANIFEST, "search", _parse_manifest)
    budget = request.budget or saved.budget
    _check_budget(path, budget, saved)

    # The number of seeds does not affect the search, so it may change between calls.
    base_request = dataclasses.replace(request, output_directory=path / _BASE_DIRECTORY, seeds=1)
    base = sweeps.plan_in_all_processes(base_request, warm_start)
    assert isinstance(base, PlannedRun)
    check_input(
        base.saved_run or not saved.searches,
        f"{path} is damaged: it has results, but {base.path} has no config.json",
    )
    searches = {}
    for condition in base.config.conditions:
        key = ConditionKey(condition.task, condition.agent)
        space = _select_space(request, condition)
        saved_space, candidates = saved.searches.get(key, _SavedSearch(space, []))
        check_input(
            saved_space == space,
            f"{path} holds a search with a different space for {key.agent} on {key.task}: "
            f"{_format_space(saved_space)}, not {_format_space(space)}",
        )
        searches[key] = Search(condition.settings, space, candidates)
    return PlannedSearch(path, base, budget, searches, manifest_bytes)


def _check_budget(path: Path, budget: int, saved: _SearchManifest) -> None:
    """Raise `PcmetaError` if `budget` is below that of a search that has started."""
    check_input(
        budget >= saved.budget or not saved.searches,
        f"budget is {budget}; expected at least the {saved.budget} of the search in {path}",
    )


def _select_space(request: TuneRequest, condition: Condition) -> SearchSpace:
    """Return the ranges of the settings that affect `condition` and that the user has not fixed."""
    space = request.space or make_default_space(condition.settings)
    excluded_names = {
        *request.settings,
        *condition.options,
        *condition.agent_config.find_unused_settings(),
    }
    check_input(
        space.keys() - excluded_names,
        f"nothing is left to search for {condition.agent} on {condition.task}: "
        f"each of {', '.join(space)} is either given or unused by that agent",
    )
    return {name: bounds for name, bounds in space.items() if name not in excluded_names}


def _format_space(space: SearchSpace) -> str:
    return " ".join(f"{name}={low:g},{high:g}" for name, (low, high) in space.items())


def _parse_manifest(content: dict[str, Any]) -> _SearchManifest:
    searches = {
        ConditionKey(search["task"], search["agent"]): _SavedSearch(
            {name: SearchRange(*bounds) for name, bounds in dict(search["space"]).items()},
            [Candidate.from_dict(candidate) for candidate in search["candidates"]],
        )
        for search in content["searches"]
    }
    return _SearchManifest(int(content["budget"]), searches)
