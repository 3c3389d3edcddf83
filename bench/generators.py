"""Seeded synthetic data with the awkward properties of real data. Each generator returns `(X, y)`."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.signal import lfilter
from scipy.special import expit

Data = tuple[Any, np.ndarray]

# Margins this spread out give an AUC near 0.87: learnable, and far from separable.
MARGIN_SPREAD = 2.0


def draw_labels(rng: np.random.Generator, signal: np.ndarray, intercept: float = -0.5) -> np.ndarray:
    """Labels from a logistic model of `signal`, or from a softmax model if it has a column per class."""
    margins = (signal - signal.mean(axis=0)) * (MARGIN_SPREAD / signal.std(axis=0))
    if margins.ndim == 1:
        return (rng.random(len(margins)) < expit(margins + intercept)).astype(np.int64)
    return np.argmax(margins + rng.gumbel(size=margins.shape), axis=1)


def sparse_coefficients(rng: np.random.Generator, p: int, share: float) -> np.ndarray:
    coef = np.zeros(p)
    used = rng.choice(p, max(2, int(share * p)), replace=False)
    coef[used] = rng.standard_normal(len(used))
    return coef


def zipf(rng: np.random.Generator, levels: int, size: int, exponent: float = 1.1) -> np.ndarray:
    """Ranks below `levels` whose frequency falls as a power, by inverting the continuous distribution."""
    power = 1 - exponent
    ranks = (1 + rng.random(size) * ((levels + 1) ** power - 1)) ** (1 / power) - 1
    return np.minimum(ranks.astype(np.int32), levels - 1)


def correlated_normal(rng: np.random.Generator, n: int, p: int, block: int, correlation: float) -> np.ndarray:
    """Standard normal columns, equally correlated within each run of `block` columns."""
    X = rng.standard_normal((n, p))
    X *= np.sqrt(1 - correlation)
    for start in range(0, p, block):
        X[:, start : start + block] += np.sqrt(correlation) * rng.standard_normal((n, 1))
    return X


def gaussian(n: int, p: int, seed: int, classes: int = 2, intercept: float = -0.5) -> Data:
    """Independent standard normal columns."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, p))
    return X, draw_labels(rng, X @ rng.standard_normal(p if classes == 2 else (p, classes)), intercept)


def correlated(n: int, p: int, seed: int, classes: int = 2, intercept: float = -0.5) -> Data:
    """Standard normal columns in correlated groups of ten."""
    rng = np.random.default_rng(seed)
    X = correlated_normal(rng, n, p, block=10, correlation=0.5)
    return X, draw_labels(rng, X @ rng.standard_normal(p if classes == 2 else (p, classes)), intercept)


def messy(n: int, p: int, seed: int) -> Data:
    """Correlated columns: a fifth heavy-tailed, a fifth rare flags, the others offset, in mixed units."""
    rng = np.random.default_rng(seed)
    X = correlated_normal(rng, n, p, block=10, correlation=0.7)
    fifth = p // 5
    heavy, flags = X[:, :fifth], X[:, p - fifth :]
    np.exp(heavy, out=heavy)
    flags[:] = flags > np.linspace(1.5, 3.7, fifth)  # set in 7% down to 0.01% of the rows
    coef = sparse_coefficients(rng, p, share=0.6)
    coef[:fifth] *= 0.3
    y = draw_labels(rng, X @ coef, intercept=-1.5)
    X[:, fifth : p - fifth] += rng.uniform(0, 5, p - 2 * fifth)
    X[:, : p - fifth] *= 10 ** rng.uniform(-2, 3, p - fifth)
    return X, y


def table(n: int, seed: int) -> Data:
    """A business table: raw amounts, a drifting date and small one-hot groups, in order of time."""
    rng = np.random.default_rng(seed)
    numbers = correlated_normal(rng, n, 10, block=5, correlation=0.8)
    numbers[:, 9] = np.linspace(-1.7, 1.7, n)
    groups = [np.eye(levels)[zipf(rng, levels, n)] for levels in (3, 4, 8)]
    X = np.hstack([numbers, *groups])
    y = draw_labels(rng, X @ rng.standard_normal(X.shape[1]), intercept=-1.8)
    X[:, :3] = np.exp(X[:, :3])
    X[:, :10] = np.round(
        X[:, :10] * [2e4, 300, 15, 12, 5, 1, 0.5, 700, 8, 100] + [0, 0, 0, 40, 55, 5, 93, 1000, 60, 2e4], 2
    )
    return X, y


def one_hot_matrix(rng: np.random.Generator, n: int, p: int, fields: int) -> sp.csr_matrix:
    shares = np.geomspace(1e-4, 1, fields)
    levels = np.maximum(2, (shares / shares.sum() * p).astype(int))
    starts = np.cumsum(levels) - levels
    indices = np.empty((n, fields), np.int32)
    for field, (start, count) in enumerate(zip(starts, levels, strict=True)):
        # Identifiers are not numbered by frequency, so the popular columns are scattered in memory.
        indices[:, field] = start + rng.permutation(count)[zipf(rng, count, n)]
    indptr = np.arange(0, n * fields + 1, fields)
    return sp.csr_matrix((np.ones(n * fields), indices.ravel(), indptr), shape=(n, levels.sum()))


def one_hot(n: int, p: int, seed: int, fields: int = 24) -> Data:
    """Click-log rows: one level of each field, with Zipf frequencies, in about `p` columns."""
    rng = np.random.default_rng(seed)
    X = one_hot_matrix(rng, n, p, fields)
    return X, draw_labels(rng, X @ sparse_coefficients(rng, X.shape[1], share=0.3), intercept=-1.5)


def raw_beside_one_hot(n: int, p: int, seed: int) -> Data:
    """Six positive columns in units from 1 to 100,000, then ten one-hot fields."""
    rng = np.random.default_rng(seed)
    numbers = np.exp(0.5 * correlated_normal(rng, n, 6, block=3, correlation=0.6))
    levels = one_hot_matrix(rng, n, p, fields=10)
    signal = numbers @ rng.standard_normal(6) + levels @ sparse_coefficients(rng, levels.shape[1], share=0.5)
    X = sp.hstack([sp.csr_matrix(numbers * np.geomspace(1, 1e5, 6)), levels], format="csr")
    return X, draw_labels(rng, signal, intercept=-1.5)


def tfidf(n: int, p: int, seed: int, classes: int = 2, topics: int = 40) -> Data:
    """Documents of about 73 distinct words, common ones mixed with a topic's own; TF-IDF with unit rows."""
    rng = np.random.default_rng(seed)
    lengths = 5 + rng.lognormal(4.3, 0.6, n).astype(np.int64)
    words = zipf(rng, p, lengths.sum())
    topic_shift = np.repeat(
        rng.integers(p, size=topics, dtype=np.int32)[rng.integers(topics, size=n)], lengths
    )
    topical = rng.random(len(words), dtype=np.float32) < 0.4
    words = rng.permutation(p).astype(np.int32)[(words + topical * topic_shift) % p]
    X = sp.csr_matrix((np.ones(len(words)), words, np.append(0, np.cumsum(lengths))), shape=(n, p))
    X.sum_duplicates()
    idf = 1 + np.log((1 + n) / (1 + np.bincount(X.indices, minlength=p)))
    X.data = (1 + np.log(X.data)) * idf[X.indices]
    X.data /= np.repeat(np.sqrt(np.add.reduceat(X.data**2, X.indptr[:-1])), np.diff(X.indptr))
    coef = np.column_stack([sparse_coefficients(rng, p, share=0.2) for _ in range(classes)])
    return X, draw_labels(rng, X @ (coef[:, 0] if classes == 2 else coef), intercept=0.0)


def wide(n: int, p: int, seed: int) -> Data:
    """Expression-like data: blocks of 50 correlated columns, of which few matter."""
    rng = np.random.default_rng(seed)
    X = correlated_normal(rng, n, p, block=50, correlation=0.6)
    return X, draw_labels(rng, X @ sparse_coefficients(rng, p, share=0.001), intercept=0.0)


def embeddings(n: int, p: int, seed: int, classes: int) -> Data:
    """float32 activations: a power-law spectrum in a rotated basis, class centres and a large common mean."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(n) % classes
    latent = rng.standard_normal((n, p), dtype=np.float32)
    latent += (3 / np.sqrt(p) * rng.standard_normal((classes, p))).astype(np.float32)[y]
    spectrum = 3 * np.arange(1, p + 1) ** -0.5
    rotation = np.linalg.qr(rng.standard_normal((p, p))).Q
    X = latent @ (spectrum[:, None] * rotation).astype(np.float32)
    X += 0.5 * rng.standard_normal(p, dtype=np.float32)
    return X, y


def many_classes(n: int, p: int, seed: int, classes: int) -> Data:
    """float32 rows of unit length around a centre for each class. With few rows there are fewer classes."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(n) % min(classes, n // 20)
    X = (rng.standard_normal((classes, p))[y] + rng.standard_normal((n, p))).astype(np.float32)
    return X / np.linalg.norm(X, axis=1, keepdims=True), y


def autoregressive(n: int, p: int, seed: int, correlation: float = 0.9) -> Data:
    """Standard normal columns, each correlated with the one before, as in spectra and time series."""
    rng = np.random.default_rng(seed)
    X = np.ascontiguousarray(
        lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.standard_normal((n, p)))
    )
    return X, draw_labels(rng, X @ rng.standard_normal(p))
