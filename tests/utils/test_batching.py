"""Padded batches have one size, and the padding does not reach the results."""

import numpy as np
import pytest

from pcmeta.utils.batching import make_batch_indices, map_in_batches


def test_the_last_batch_repeats_the_last_index():
    assert make_batch_indices(5, 3).tolist() == [[0, 1, 2], [3, 4, 4]]
    assert make_batch_indices(3, 3).tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("row_count", [1, 4, 9])
def test_map_in_batches_returns_one_result_per_row(row_count):
    def add_columns(batch):
        assert len(batch["left"]) == len(batch["right"]) == 4
        return batch["left"] + batch["right"]

    values = np.arange(row_count)
    results = map_in_batches(add_columns, {"left": values, "right": 10 * values}, 4)
    np.testing.assert_array_equal(results, 11 * values)
