"""Fit two million generated rows, and print the time and a confusion matrix."""

import time

import numpy as np

from fastlogreg import LogisticRegression, metrics

N_TRAIN, N_TEST, N_FEATURES = 2_000_000, 100_000, 50

rng = np.random.default_rng(0)
X = rng.standard_normal((N_TRAIN + N_TEST, N_FEATURES), dtype=np.float32)
y = X @ rng.normal(0, 0.4, N_FEATURES).astype(np.float32) > rng.logistic(size=len(X))

print(f"Fitting {N_TRAIN:,} rows of {N_FEATURES} features. The first run ever also compiles the kernels.")
for attempt in ("first fit", "second fit"):
    start = time.perf_counter()
    model = LogisticRegression().fit(X[:N_TRAIN], y[:N_TRAIN])
    print(f"{attempt}: {time.perf_counter() - start:.2f} s, {model.n_passes_:.1f} passes over the data")

print(f"converged: {model.converged_}\n\nOn {N_TEST:,} held-out rows:")
print(metrics.confusion_matrix(y[N_TRAIN:], model.predict(X[N_TRAIN:])))
