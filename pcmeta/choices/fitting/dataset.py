"""Recorded trials as the arrays that a likelihood scans, with their cross-validation folds."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from pcmeta.choices.trials.recording import Recording
from pcmeta.choices.trials.teacher_forcing import encode_observations
from pcmeta.protocols import Experience
from pcmeta.utils.batching import make_batch_indices

FOLD_COUNT = 2
_MAX_FOLD_BLOCK_SIZE = 10  # a subject's trials alternate between the folds in blocks of this size


class TrialInputs(NamedTuple):
    """The inputs of a model on one trial or, with a leading axis, on a sequence of trials.

    Attributes:
        is_first: Whether the trial starts an episode.
        first_observation: The episode's initial observation, if `is_first`.
        experience: The recorded action, reward and observation.
        fold: The index of the trial's cross-validation fold.
        scores: The action scores of a `ReadoutModel`, or None for any other model.
    """

    is_first: Bool[Any, "..."]
    first_observation: Float[Any, "... features"]
    experience: Experience
    fold: Int[Any, "..."]
    scores: Float[Any, "... actions"] | None = None


class ChoiceDataset(NamedTuple):
    """The answered trials of a recording, sorted by subject, episode and step.

    Attributes:
        trials: The sorted trials, padded by `pad_to_power_of_two`.
        rows: The index of each sorted trial in `Recording.trials`.
        trial_counts: The number of trials of each subject.
    """

    trials: TrialInputs
    rows: Int[np.ndarray, " trials"]
    trial_counts: Int[np.ndarray, " subjects"]

    @classmethod
    def from_recording(cls, recording: Recording) -> Self:
        """Sort the trials of `recording`, and assign them to folds."""
        trials, subject_indices = recording.trials, recording.subjects.indices
        rows = np.lexsort((trials.episodes.step, trials.episodes.episode_index, subject_indices))
        trial_counts = np.bincount(subject_indices)

        def encode_sorted(observations: np.ndarray) -> Any:
            return np.asarray(encode_observations(recording.task, observations), np.float64)[rows]

        inputs = TrialInputs(
            is_first=trials.episodes.step[rows] == 0,
            first_observation=encode_sorted(trials.first_observation),
            experience=Experience(
                trials.action[rows], trials.reward[rows], encode_sorted(trials.observation)
            ),
            fold=_assign_folds(trial_counts),
        )
        return cls(jax.tree.map(pad_to_power_of_two, inputs), rows, trial_counts)


def pad_to_power_of_two(values: np.ndarray) -> np.ndarray:
    """Pad `values` with its last row, so that datasets of similar size share compiled programs."""
    padded_size = 1 << (len(values) - 1).bit_length()
    return values[make_batch_indices(len(values), padded_size).ravel()]


def _assign_folds(trial_counts: Int[np.ndarray, " subjects"]) -> Int[np.ndarray, " trials"]:
    """Return each sorted trial's fold. A subject with few trials has smaller blocks."""
    offsets = np.repeat(trial_counts.cumsum() - trial_counts, trial_counts)
    index_in_subject = np.arange(len(offsets)) - offsets
    block_sizes = np.clip(trial_counts // FOLD_COUNT, 1, _MAX_FOLD_BLOCK_SIZE)
    return (index_in_subject // np.repeat(block_sizes, trial_counts) % FOLD_COUNT).astype(np.int8)
