"""A pytest plugin that runs scikit-learn's own installed tests on our classes.

    python -m pytest -p tests.sklearn_suite --pyargs sklearn.linear_model.tests.test_logistic

The exclusions are written for scikit-learn 1.9 and 1.10. In a pattern, `*` stands for any text.
"""

import re
from collections import Counter

import sklearn.linear_model

import fastlogreg

sklearn.linear_model.LogisticRegression = fastlogreg.LogisticRegression
sklearn.linear_model.LogisticRegressionCV = fastlogreg.LogisticRegressionCV

EXCLUSIONS = {
    "the array API": ["test_logistic_regression_array_api_*", "test_logistic_regression_cv_array_api_*"],
    "callbacks": [
        "test_logistic_regression_callback*",
        "test_logistic_regression_fit_stopped_by_callback",
        # It wants `fit` to take any keyword, which scikit-learn routes only to callbacks.
        "test_logistic_regression_passing_params_without_enabling_metadata_routing",
    ],
    "a private helper": [
        "test_logistic_regression_path_*",
        "test_consistency_path*",
        "test_logistic_cv_multinomial_score*",
        "test_logreg_predict_proba_multinomial*",
        "test_get_default_scorer",
    ],
    "one solver's quirk": [
        "test_check_solver_option*",  # refusals of penalties that only some solvers have
        "test_liblinear_dual_random_state*",  # wants the seed to change the answer
        "test_liblinear_multiclass_raises*",
        "test_liblinear_with_large_values",  # wants a refusal of 1e40
        "test_large_sparse_matrix[*-liblinear]",  # wants a refusal of 64-bit indices
        "test_large_sparse_matrix[*-sag*]",
        "test_large_sparse_matrix[*-newton-cd]",
        "test_tags*",  # wants liblinear to refuse three classes, and other solvers to take the array API
        "test_newton_cholesky_fallback_to_lbfgs",
    ],
    "a message's wording": [
        "test_max_iter*",  # each solver's own text; and a fit that converges in four steps does not warn
        "test_l1_ratio_non_elasticnet",
    ],
    "a deprecation": [
        "test_penalty_deprecated*",
        "test_l1_ratio_None_deprecated",
        "test_lr_penalty_l1ratio_incompatible[l1-0.0]",  # warns on a plain penalty="l1"
        "test_logisticregression_warns_with_n_jobs",
        "test_logisticregressioncv_warns_with_use_legacy_attributes",
        "test_lr_scoring_warns",
        "test_C_deprecated",
        "test_Cs_deprecated",
        "test_dual_deprecated*",
        "test_intercept_scaling_deprecated*",
        "test_liblinear_deprecated*",
        "test_use_legacy_attributes_deprecated*",
    ],
    "documented: coef_ is float64": ["test_dtype_match*"],
    "documented: the starting point": [
        "test_zero_max_iter[liblinear]",
        "test_zero_max_iter[newton-*]",
        "test_zero_max_iter[sag*]",
    ],
    "documented: the grid grows": ["test_n_iter[False-lbfgs]"],  # its best C is the last of four
    "documented: no legacy CV layout": [
        "test_logistic_cv[*True]",
        "test_n_iter[True-*]",
        "test_multinomial_cv_iris*",
        "test_LogisticRegressionCV_on_folds",
    ],
}
if sklearn.__version__.startswith("1.9."):  # from 1.10, these use the new layout
    EXCLUSIONS["documented: no legacy CV layout"] += [
        "test_LogisticRegressionCV_no_refit*",
        "test_LogisticRegressionCV_elasticnet_attribute_shapes*",
        "test_scores_attribute_layout_elasticnet",
        "test_lr_cv_scores_differ_when_sample_weight_is_requested*",
    ]
excluded = Counter()


def reason_to_exclude(name):
    for reason, patterns in EXCLUSIONS.items():
        if any(re.fullmatch(re.escape(pattern).replace(r"\*", ".*"), name) for pattern in patterns):
            return reason


def pytest_collection_modifyitems(config, items):
    assert all(item.module.LogisticRegression is fastlogreg.LogisticRegression for item in items)
    reasons = {item: reason_to_exclude(item.name) for item in items}
    excluded.update(filter(None, reasons.values()))
    config.hook.pytest_deselected(items=[item for item in items if reasons[item]])
    items[:] = [item for item in items if not reasons[item]]


def pytest_terminal_summary(terminalreporter):
    for reason, count in excluded.most_common():
        terminalreporter.write_line(f"{count:4} excluded: {reason}")
