"""The average of the folds' models, when a fold may have trained on only some of the classes."""

import numpy as np


def informative_folds(has_class: np.ndarray) -> np.ndarray:
    """Return the folds that trained on two classes or more; all, if none did. The mask is folds × classes."""
    folds = np.flatnonzero(has_class.sum(axis=1) >= 2)
    return folds if len(folds) else np.arange(len(has_class))


def average_models(coefs: np.ndarray, has_class: np.ndarray) -> np.ndarray:
    """Return the mean of `coefs`, which is folds × outputs × (features + 1).

    A fold that lacks a class holds only a stand-in for it, so each class is averaged over the folds that
    have it. Softmax ignores a shift that is common to a fold's classes, and a mean over only some folds would
    not, so those shifts are removed first.
    """
    if coefs.shape[1] == 1 or has_class.all():
        return coefs.mean(axis=0)
    aligned = coefs - fold_shifts(coefs, has_class)[:, None]
    is_counted = has_class | ~has_class.any(axis=0)  # a class that no fold has keeps its stand-in
    return aligned.mean(axis=0, where=is_counted[..., None])


def fold_shifts(coefs: np.ndarray, has_class: np.ndarray) -> np.ndarray:
    """Return the shifts in the least-squares fit of coefs[f, k] = shift[f] + effect[k], where f has class k.

    Eliminating the effects, which are means over folds, leaves one equation for each fold. The shifts that
    are returned add up to zero.
    """
    fold_weights = has_class / np.maximum(has_class.sum(axis=0), 1)
    class_means = np.einsum("fk,fkj->kj", fold_weights, coefs)
    deviations = np.einsum("fk,fkj->fj", has_class, coefs - class_means)
    normal_matrix = np.diag(has_class.sum(axis=1)) - fold_weights @ has_class.T
    return np.linalg.pinv(normal_matrix, rtol=1e-9, hermitian=True) @ deviations
