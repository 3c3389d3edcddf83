"""The fits that are timed: generated ones by name, and data sets read from `.npz` files."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from bench import generators


@dataclass(frozen=True)
class Workload:
    """One fit. `y` is 0..K-1, and `required` is the speed-up aimed for over the fastest peer."""

    X: Any
    y: np.ndarray
    C: float = 1.0
    l1_ratio: float = 0.0
    sample_weight: np.ndarray | None = None
    required: float = 1.0

    @property
    def params(self) -> dict[str, float]:
        """Keywords for `LogisticRegression`."""
        return {"C": self.C, "l1_ratio": self.l1_ratio}

    @property
    def n_classes(self) -> int:
        return int(self.y.max()) + 1

    def describe(self) -> str:
        n, p = self.X.shape
        storage = "sparse" if sp.issparse(self.X) else "dense"
        penalty = {0: "L2", 1: "L1"}.get(self.l1_ratio, "elastic net")  # type: ignore[call-overload]
        return f"{n:,} × {p:,} {storage} {self.X.dtype}, {self.n_classes} classes, {penalty}, C = {self.C:g}"


Maker = Callable[[float, int], Workload]

# Fewer rows or columns than this no longer resemble the workload, and may miss a class.
SMALLEST_SIDE = 200


def scaled(size: int, scale: float) -> int:
    return max(SMALLEST_SIDE, round(size * scale))


def tall(generate: Callable[..., generators.Data], n: int, **fit: Any) -> Maker:
    """A workload whose rows grow with the scale."""
    return lambda scale=1.0, seed=0: Workload(*generate(scaled(n, scale), seed=seed), **fit)


def broad(generate: Callable[..., generators.Data], n: int, p: int, **fit: Any) -> Maker:
    """A workload whose rows and columns both grow with the scale."""
    return lambda scale=1.0, seed=0: Workload(*generate(scaled(n, scale), scaled(p, scale), seed), **fit)


def bootstrap(scale: float = 1.0, seed: int = 0) -> Workload:
    X, y = generators.messy(scaled(500_000, scale), 50, seed)
    counts = np.random.default_rng(seed).poisson(1.0, len(y)).astype(np.float64)
    return Workload(X, y, sample_weight=counts, required=2)


def rare_positives(scale: float = 1.0, seed: int = 0) -> Workload:
    n = max(10_000, scaled(1_000_000, scale))  # keeps about ten positives at any scale
    return Workload(*generators.correlated(n, 50, seed, intercept=-8.9), required=2)


WORKLOADS: dict[str, Maker] = {
    "gaussian": tall(partial(generators.gaussian, p=50), 2_000_000, required=3),
    "messy_l2": tall(partial(generators.messy, p=100), 1_000_000, required=15),
    "messy_l1": tall(partial(generators.messy, p=100), 1_000_000, l1_ratio=1.0, required=15),
    "table": tall(generators.table, 300_000, required=6),
    "small": tall(partial(generators.gaussian, p=20), 500, required=3),
    "onehot_l2": broad(generators.one_hot, 1_000_000, 400_000, C=0.1, required=2),
    "onehot_l1": broad(generators.one_hot, 1_000_000, 400_000, C=0.1, l1_ratio=1.0, required=3),
    "tfidf_l2": broad(generators.tfidf, 300_000, 200_000, C=4.0, required=3),
    "tfidf_l1": broad(generators.tfidf, 300_000, 200_000, l1_ratio=1.0, required=2),
    "wide_l2": broad(generators.wide, 500, 40_000, required=5),
    "wide_l1": broad(generators.wide, 500, 40_000, l1_ratio=1.0, required=3),
    "multiclass": tall(partial(generators.correlated, p=100, classes=10), 200_000, required=5),
    "embeddings_2": tall(partial(generators.embeddings, p=768, classes=2), 50_000, required=3),
    "embeddings_10": tall(partial(generators.embeddings, p=768, classes=10), 50_000, required=3),
    "embeddings_100": tall(partial(generators.embeddings, p=768, classes=100), 50_000, required=3),
    "classes_1000": tall(partial(generators.many_classes, p=128, classes=1000), 20_000, required=3),
    "columns_2000_chained": broad(generators.autoregressive, 20_000, 2000, required=2),
    "columns_2000_grouped": broad(generators.correlated, 20_000, 2000, required=2),
    "raw_beside_onehot": broad(generators.raw_beside_one_hot, 200_000, 20_000, required=2),
    "elastic_net": broad(generators.tfidf, 100_000, 100_000, l1_ratio=0.5, required=2),
    "rare_positives": rare_positives,
    "bootstrap": bootstrap,
}


def from_arrays(X: Any, y: Any, **fit: Any) -> Workload:
    """A workload from the user's own data, with labels of any type."""
    y = np.asarray(y)
    if y.shape != X.shape[:1]:
        raise ValueError(f"y has shape {y.shape}, but X has {X.shape[0]} rows")
    workload = Workload(X, np.unique(y, return_inverse=True)[1], **fit)
    return replace(workload, required=required_ratio(workload))


def required_ratio(workload: Workload) -> float:
    """The speed-up aimed for on real data of this kind."""
    n, p = workload.X.shape
    if sp.issparse(workload.X):
        return 2
    if workload.n_classes > 2:
        return 3
    if p > n:
        return 3 if workload.l1_ratio else 5
    return 6 if n >= 200_000 and not workload.l1_ratio else 1


def load_npz(path: Path, **fit: Any) -> Workload:
    """Read `y`, an optional `sample_weight`, and `X` or CSR arrays: `data`, `indices`, `indptr`, `shape`."""
    with np.load(path) as arrays:
        if "y" not in arrays or not ("X" in arrays or "indptr" in arrays):
            raise ValueError(
                f"{path} needs `y` and either `X` or a CSR matrix's arrays; it has {arrays.files}"
            )
        if "X" in arrays:
            X = arrays["X"]
        else:
            X = sp.csr_matrix((arrays["data"], arrays["indices"], arrays["indptr"]), tuple(arrays["shape"]))
        return from_arrays(X, arrays["y"], sample_weight=arrays.get("sample_weight"), **fit)


def file_workload(path: Path, l1_ratio: float, halves: bool, scale: float = 1.0, seed: int = 0) -> Workload:
    """A file's rows in their own order; a scale below 1 keeps a random share of them."""
    whole = load_npz(path)
    X, y, weights = whole.X, whole.y >= whole.n_classes / 2 if halves else whole.y, whole.sample_weight
    if scale < 1:
        rows = np.sort(np.random.default_rng(seed).permutation(len(y))[: scaled(len(y), scale)])
        X, y, weights = X[rows], y[rows], None if weights is None else weights[rows]
    return from_arrays(X, y, l1_ratio=l1_ratio, sample_weight=weights)


def file_workloads(path: Path) -> dict[str, Maker]:
    """`NAME_l2` and `NAME_l1` for an `.npz` file, or for each one in a folder.

    A file of more than two classes also gives `NAME_halves_l2` and `NAME_halves_l1`: the first half of the
    classes against the second.
    """
    workloads: dict[str, Maker] = {}
    for file in sorted(path.glob("*.npz")) if path.is_dir() else [path]:
        with np.load(file) as arrays:
            multiclass = "y" in arrays and len(np.unique(arrays["y"])) > 2
        for halves in (False, True) if multiclass else (False,):
            for penalty, l1_ratio in (("l2", 0.0), ("l1", 1.0)):
                name = f"{file.stem}{'_halves' if halves else ''}_{penalty}"
                workloads[name] = partial(file_workload, file, l1_ratio, halves)
    return workloads
