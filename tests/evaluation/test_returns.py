"""Evaluation on a task whose reference has action values that are expensive to compute."""

import pytest

from pcmeta import evaluate, make_task


def test_costly_action_values_are_not_used_for_variance_reduction(monkeypatch):
    task = make_task("tiger:horizon=4")
    exact = evaluate(task, task.bayes_agent(), 1)
    monkeypatch.setattr("pcmeta.bayes.finite.COSTLY_VECTOR_ENTRIES", 0)
    monkeypatch.delitem(vars(task), "reference_info")  # a cached property
    sampled = evaluate(task, task.bayes_agent(), 1)
    assert exact["sem"] < 1e-9 < sampled["sem"]
    assert sampled["return"] == pytest.approx(exact["return"], abs=4 * sampled["sem"])
