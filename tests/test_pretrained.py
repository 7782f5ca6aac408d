"""The committed run from which a fresh clone redraws Fig. 3."""

from pathlib import Path

import pcmeta

PRETRAINED_DIRECTORY = Path(__file__).parents[1] / "pretrained"


def test_pretrained_run_is_finished_and_has_the_default_settings():
    run = pcmeta.Run(PRETRAINED_DIRECTORY)
    assert not run.unfinished_conditions and len(run.config.conditions) == 4
    for condition in run.config.conditions:
        assert condition.settings == pcmeta.preset_settings(condition.task, condition.agent)
    scores = run.summary().score
    assert len(scores) == 4 * 8 and scores.min() > 0.98


def test_pretrained_run_is_small_and_contains_no_absolute_path():
    files = [path for path in (PRETRAINED_DIRECTORY / "checkpoints").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 2_000_000
    assert not any(b" to /" in path.read_bytes() for path in files if path.suffix == ".txt")
