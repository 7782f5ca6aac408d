"""The defaults of a reference's optional attributes, as a task reports them."""

import dataclasses
import math
from types import SimpleNamespace

import pytest

from pcmeta import PcmetaError, make_task


def make_task_with_reference(**attributes):
    reference = SimpleNamespace(value=3, random=1, **attributes)
    return dataclasses.replace(make_task("oracle"), planner=lambda horizon, gamma: reference)


def test_omitted_attributes_have_defaults():
    info = make_task_with_reference().reference_info
    assert (info.returns.value, info.returns.upper, info.returns.random) == (3, 3, 1)
    assert math.isnan(info.returns.blind) and math.isnan(info.blind_upper)
    assert info.value_sem is None
    assert info.has_action_values and not info.has_costly_gaps and not info.is_time_invariant


def test_declared_attributes_override_defaults():
    info = make_task_with_reference(upper=4, blind=2, is_time_invariant=True).reference_info
    assert (info.returns.upper, info.returns.blind, info.blind_upper) == (4, 2, 2)
    assert info.is_time_invariant


def test_heuristic_has_action_values_only_with_belief_value():
    heuristic = make_task_with_reference(optimal=False, upper=4).reference_info
    assert math.isnan(heuristic.returns.upper) and not heuristic.has_action_values
    with_values = make_task_with_reference(optimal=False, belief_value=lambda belief, step: 3)
    assert with_values.reference_info.has_action_values


def test_task_without_reference_has_nan_returns():
    task = dataclasses.replace(make_task("oracle"), planner=None)
    assert not task.has_reference
    assert all(map(math.isnan, task.reference_returns))
    with pytest.raises(PcmetaError, match="oracle has no Bayes reference"):
        _ = task.reference_info
