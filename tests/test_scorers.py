"""Scorers and metadata routing against scikit-learn's LogisticRegressionCV."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import make_data
from sklearn import config_context, linear_model
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.metrics import f1_score, get_scorer, make_scorer
from sklearn.model_selection import GroupKFold, KFold, cross_validate

from fastlogreg import LogisticRegressionCV

X, y = make_data(240)
WEIGHTS = np.random.default_rng(1).random(240)
GROUPS = np.arange(240) % 8


def pair(**options):
    options = {"Cs": [0.01, 1.0], "cv": KFold(3), "l1_ratios": (0,), "use_legacy_attributes": False} | options
    peer = linear_model.LogisticRegressionCV(solver="newton-cholesky", tol=1e-10, **options)
    return LogisticRegressionCV(**options), peer


@pytest.fixture
def routing():
    with config_context(enable_metadata_routing=True):
        yield


@pytest.mark.parametrize("labels", [[1, 2], ["no", "yes"], [-1, 1]], ids=str)
@pytest.mark.parametrize("scoring", ["f1", "recall", "balanced_accuracy", get_scorer("neg_brier_score")])
def test_scores_of_any_labels(scoring, labels):
    ours, theirs = (model.fit(X, np.array(labels)[y], WEIGHTS) for model in pair(scoring=scoring))
    assert_allclose(ours.scores_, theirs.scores_)


@pytest.mark.parametrize("scoring", ["f1", "average_precision"])
def test_the_second_of_two_text_labels_is_positive(scoring):
    text = np.array(["no", "yes"])[y]
    ours, theirs = pair(scoring=scoring)
    assert_allclose(ours.fit(X, text).scores_, theirs.fit(X, y).scores_)
    assert ours.score(X, text) == pytest.approx(theirs.score(X, y))


def test_a_scorer_keeps_its_own_positive_label():
    ours = pair(scoring=make_scorer(f1_score, pos_label=0))[0]
    assert_allclose(ours.fit(X, y).scores_, pair(scoring="f1")[1].fit(X, 1 - y).scores_)


def test_a_test_fold_may_lack_a_class():
    labels = np.where(np.arange(240) % 120 < 10, 2, y)
    ours, theirs = (model.fit(X, labels) for model in pair(scoring=get_scorer("neg_log_loss")))
    assert_allclose(ours.scores_, theirs.scores_, rtol=1e-6)


def test_a_scorer_sees_the_penalty():
    model = LogisticRegressionCV(Cs=[3, 1], l1_ratios=[0, 0.5], scoring=lambda m, X, y: m.C + m.l1_ratio)
    assert_allclose(model.fit(X, y).scores_[0], [[3, 1], [3.5, 1.5]])
    assert model.score(X, y) == 3.5


@pytest.mark.parametrize("request_", [True, False, "other"])
def test_a_scorer_gets_the_weights_that_it_requests(routing, request_):
    scorer = get_scorer("accuracy").set_score_request(sample_weight=request_)
    extra = {"other": WEIGHTS[::-1]} if request_ == "other" else {}
    ours, theirs = (model.fit(X, y, WEIGHTS, **extra) for model in pair(scoring=scorer))
    assert_allclose(ours.scores_, theirs.scores_)
    given = {"sample_weight": WEIGHTS} if request_ is True else extra
    assert ours.score(X, y, **given) == pytest.approx(theirs.score(X, y, **given))


def test_other_metadata_is_cut_to_the_test_rows(routing):
    def profit(y_true, y_pred, price, fee):
        return np.sum(price * (y_true == y_pred)) - fee

    scorer = make_scorer(profit).set_score_request(price=True, fee=True)
    given = {"price": pd.Series(WEIGHTS, np.arange(240)[::-1]), "fee": 2, "site": GROUPS}
    models = pair(scoring=scorer, cv=GroupKFold(3).set_split_request(groups="site"))
    ours, theirs = (model.fit(X, y, **given) for model in models)
    assert_allclose(ours.scores_, theirs.scores_)


def test_metadata_that_nothing_requests_is_refused(routing):
    for model in pair(scoring=get_scorer("accuracy")):
        with pytest.raises(UnsetMetadataPassedError):
            model.fit(X, y, WEIGHTS)
        with pytest.raises(TypeError, match="not routed"):
            model.fit(X, y, groups=GROUPS)


def test_extra_keywords_need_routing():
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        LogisticRegressionCV().fit(X, y, price=WEIGHTS)


def test_nested_cross_validation_routes_groups_and_weights(routing):
    scorer = get_scorer("neg_log_loss").set_score_request(sample_weight=True)
    named = pair(scoring="neg_log_loss", cv=GroupKFold(3))[0].set_score_request(sample_weight=True)
    params = {"groups": GROUPS, "sample_weight": WEIGHTS}
    results = []
    for model in (named, *pair(scoring=scorer, cv=GroupKFold(3))):
        model.set_fit_request(sample_weight=True)
        found = cross_validate(model, X, y, cv=GroupKFold(2), params=params, return_estimator=True)
        results.append([*found["test_score"], *found["estimator"][0].scores_.ravel()])
    assert_allclose(results[0], results[2], rtol=1e-6)
    assert_allclose(results[1], results[2], rtol=1e-6)
