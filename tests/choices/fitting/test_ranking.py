"""`rank_models`."""

import numpy as np
import pandas as pd
import pytest

import pcmeta
from pcmeta import PcmetaError


def test_ranking_pairs_subjects_and_counts_ties():
    bic_by_model = {"worse": [12, 23], "better": [10, 23], "worst": [20, 40]}
    fits = pd.DataFrame(bic_by_model).rename_axis("subject").reset_index()
    fits = fits.melt("subject", var_name="model", value_name="bic")
    fits = fits.assign(trials=2, log_likelihood=0, held_out_log_likelihood=[-1] * 5 + [-np.inf])
    ranking = pcmeta.rank_models(fits)
    assert ranking.model.tolist() == ["better", "worse", "worst"]
    assert ranking.best_for.tolist() == [2, 1, 0]
    # Two subjects are too few for a confidence interval, so only the mean is not NaN.
    assert ranking.filter(like="bic").iloc[2].dropna().tolist() == [13.5]
    assert ranking.held_out_per_trial.tolist() == [-0.5, -0.5, -np.inf]
    with pytest.raises(PcmetaError, match="one row for each subject and model"):
        pcmeta.rank_models(fits[1:])
