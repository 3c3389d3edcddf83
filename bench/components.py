"""Switch off one component of the solvers at a time, and print fits' passes and time with and without it.

A fit whose plans and passes a component does not change is left out. Ratios above 1 mean that it helps.
"""

import argparse
import contextlib
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import fastlogreg
from bench import frames, generators, measure
from bench.arguments import matching, positive
from bench.workloads import WORKLOADS, Maker, Workload, file_workloads, scaled
from fastlogreg.paths import continuation
from fastlogreg.solvers import driver, plan
from fastlogreg.solvers.methods import dual_ascent

REPEATS = 3


def never(*arguments: Any) -> bool:
    return False


# For each component: the module or class that holds its switch, the switch's name, and its value when off.
COMPONENTS: dict[str, tuple[Any, str, Any]] = {
    "plain-newton": (plan, "suits_plain_newton", never),
    "sample-start": (plan, "sample_rows", never),
    "sampled-hessian": (plan, "suits_sampled_hessian", never),
    "hessian-reuse": (plan, "suits_hessian_reuse", never),
    "elimination": (plan, "suits_elimination", never),
    "thresholded-levels": (plan, "suits_thresholds", never),
    "saturated-start": (plan, "suits_saturation", never),
    "newton-cg": (plan, "FEW_COEFFICIENTS", np.inf),
    "lbfgs": (plan, "suits_lbfgs", never),
    "row-space": (plan, "suits_row_space", never),
    "interior-point": (plan, "suits_interior_point", never),
    "dual-ascent": (plan, "suits_dual_ascent", never),
    "lagging-columns": (dual_ascent, "LAGGING_COEFFICIENTS", 0),
    "working-set": (plan, "suits_working_set", never),
    "column-sweeps": (plan, "SWEPT_ROWS", 0),
    "rough-sweeps": (plan, "suits_rough_sweeps", never),
    "whitened-sgd": (plan, "suits_whitening", never),
    "batched-path": (continuation, "suits_batched_path", never),
    "screened-path": (continuation, "suits_screened_path", never),
}


class Fit(NamedTuple):
    make: Maker
    options: dict[str, Any] = {}
    is_path: bool = False


def skewed(scale: float, seed: int) -> Workload:
    """Raw columns that span many orders of magnitude, and so all but separate the classes."""
    random = np.random.default_rng(seed)
    logs = random.standard_normal((scaled(1500, scale), scaled(1000, scale)))
    X = np.exp(3 * logs + random.uniform(0, 9, logs.shape[1]))
    return Workload(X, (logs[:, 0] + random.logistic(size=len(X)) > 0).astype(int))


def many_columns(scale: float, seed: int) -> Workload:
    return Workload(*generators.correlated(scaled(20_000, scale), 1500, seed))


def many_levels(scale: float, seed: int) -> Workload:
    return Workload(*frames.one_wide_factor(50_000, scale, seed))


FITS = {name: Fit(make) for name, make in WORKLOADS.items()} | {
    "skewed": Fit(skewed),
    "many_columns": Fit(many_columns),
    "onehot_l1_bounded": Fit(WORKLOADS["onehot_l1"], {"bounds": (0, None)}),
    "tfidf_l1_bounded": Fit(WORKLOADS["tfidf_l1"], {"bounds": (0, None)}),
    "gaussian_sgd": Fit(WORKLOADS["gaussian"], {"solver": "sgd"}),
    "messy_sgd": Fit(WORKLOADS["messy_l2"], {"solver": "sgd"}),
    "levels_l2": Fit(many_levels),
    "levels_l1": Fit(many_levels, {"penalty": "l1"}),
    "levels_none": Fit(many_levels, {"penalty": None}),
    "tall_path": Fit(WORKLOADS["table"], is_path=True),
    "wide_path": Fit(WORKLOADS["wide_l1"], is_path=True),
}


def runner(fit: Fit, workload: Workload) -> Callable[[], tuple[float, bool]]:
    """Return a call that makes the fit, and gives its passes and whether it converged."""

    def path() -> tuple[float, bool]:
        found = fastlogreg.regularization_path(workload.X, workload.y)
        return found.n_passes, bool(found.converged.all())

    def single() -> tuple[float, bool]:
        model = fastlogreg.LogisticRegression(**workload.params, **fit.options)
        model.fit(workload.X, workload.y, workload.sample_weight)
        return model.n_passes_, model.converged_

    return path if fit.is_path else single


def with_plans(run: Callable[[], Any]) -> tuple[Any, list[plan.Plan]]:
    """Return what `run` gives, and the plans that it followed."""
    plans = []

    def recorded(*arguments: Any, **keywords: Any) -> plan.Plan:
        plans.append(plan.plan(*arguments, **keywords))
        return plans[-1]

    with mock.patch.object(driver, "plan", recorded):
        return run(), plans


def compare(name: str, run: Callable[[], tuple[float, bool]], components: list[str]) -> None:
    run()  # which may compile
    (passes, converged_with), plans = with_plans(run)
    for component in components:
        switched_off = partial(mock.patch.object, *COMPONENTS[component])
        with switched_off():
            (passes_without, converged), plans_without = with_plans(run)
        if passes_without == passes and plans_without == plans:
            continue
        times: tuple[list[float], list[float]] = [], []
        for _ in range(REPEATS):
            for found, context in zip(times, (contextlib.nullcontext, switched_off), strict=True):
                with context():
                    found.append(measure.seconds(run)[0])
        seconds, seconds_without = map(statistics.median, times)
        print(
            f"{component:<19}{name:<22}{passes:>8.0f}{passes_without:>9.0f}"
            f"{measure.format_figure(seconds):>10}{measure.format_figure(seconds_without):>10}"
            f"{seconds_without / seconds:>7.2f}"
            f"{'' if converged >= converged_with else '  did not converge without it'}",
            flush=True,
        )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.components", description=__doc__)
    parser.add_argument("components", nargs="*", default=["*"], help=f"any of {', '.join(COMPONENTS)}")
    parser.add_argument("--fits", nargs="+", default=["*"], help="fits to run, with * as a wildcard")
    parser.add_argument(
        "--data", type=Path, help="an .npz file, or a folder of them, in place of generated data"
    )
    parser.add_argument("--scale", type=positive, default=1.0, help="the size of the data (default: 1)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    fits = {name: Fit(make) for name, make in file_workloads(options.data).items()} if options.data else FITS
    try:
        components = matching(list(COMPONENTS), options.components)
        names = matching(list(fits), options.fits)
    except ValueError as error:
        parser.error(str(error))
    print(f"{'component':<19}{'fit':<22}{'passes':>8}{'without':>9}{'time':>10}{'without':>10}{'ratio':>7}")
    with warnings.catch_warnings(action="ignore", category=fastlogreg.ConvergenceWarning):
        for name in names:
            compare(name, runner(fits[name], fits[name].make(options.scale, options.seed)), components)


if __name__ == "__main__":
    main()
