"""Items that lie far outside all that a model saw are named, and ordinary ones never are."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer
from support import catalog_of, fit

from fvcli.batch import Batch, Rows
from fvcli.fit import outliers
from fvcli.fit.outliers import far_items, far_names
from fvcli.mixture.gaussian import Diagonal
from fvcli.mixture.model import Model

COUNTS = np.random.default_rng(0).lognormal(3, 1.5, (40, 30, 6)).round()


@pytest.mark.parametrize("covariance", ["diag", "full"])
def test_raw_counts_are_far_from_a_model_of_their_arcsinh(covariance):
    items = list(np.arcsinh(COUNTS / 5))
    model = fit(np.concatenate(items), components=2, covariance=covariance, restarts=1, max_iter=3)
    items[7], items[8], items[9] = COUNTS[7], COUNTS[8, :0], COUNTS[9, :2]
    assert far_names(model, catalog_of(items).items) == ["7", "9"]
    assert np.flatnonzero(far_items(model, Batch.of([Rows(rows) for rows in items]))).tolist() == [7, 9]


def test_a_far_item_in_the_sample_has_all_the_others_judged(monkeypatch):
    monkeypatch.setattr(outliers, "SAMPLED_ITEMS", 4)
    model = fit(np.arcsinh(COUNTS[0]), components=1)
    assert len(far_names(model, catalog_of(list(COUNTS * 10)).items)) == len(COUNTS)


def test_the_preprocessing_comes_first():
    model = fit(np.concatenate(COUNTS), components=1, arcsinh=5.0)
    assert not far_names(model, catalog_of(list(COUNTS)).items)


def test_new_rows_of_a_skewed_table_are_not_far():
    rows = load_breast_cancer().data
    assert not far_names(fit(rows[::8]), catalog_of(list(rows[:, None])).items)


def test_a_channel_that_wakes_up_does_not_decide_alone():
    variances = np.r_[1e-12, np.full(63, 2.0)][None]
    model = Model(Diagonal(np.ones(1), np.zeros((1, 64)), variances))
    assert not far_names(model, catalog_of([np.ones((3, 64))]).items)
