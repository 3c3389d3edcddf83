"""Classify text by sparse TF-IDF features, and list the words that decide it.

    python examples/text.py [FOLDER ...]

Each FOLDER holds the text files of one class. Without any, the job is to tell the docstrings of SciPy's
statistics from those of its signal processing, which needs no download. Needs scikit-learn for the features.
"""

import inspect
import sys
from pathlib import Path

import numpy as np
import scipy.signal
import scipy.stats
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import train_test_split

from fastlogreg import LogisticRegressionCV, metrics


def paragraphs(module):
    docs = (inspect.getdoc(function) or "" for _, function in inspect.getmembers(module, inspect.isfunction))
    return sorted(
        {part for doc in docs for part in doc.split("\n\n") if len(part) > 80 and ">>>" not in part}
    )


def files(folder):
    return [path.read_text(errors="replace") for path in sorted(Path(folder).rglob("*")) if path.is_file()]


corpus = {folder: files(folder) for folder in sys.argv[1:]}
corpus = corpus or {module.__name__: paragraphs(module) for module in (scipy.signal, scipy.stats)}
texts, labels = zip(*((text, label) for label, found in corpus.items() for text in found), strict=True)
train, test, y_train, y_test = train_test_split(texts, labels, stratify=labels, random_state=0)

words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
X = words.fit_transform(train)
model = LogisticRegressionCV(l1_ratios=[1.0], one_standard_error=True).fit(X, y_train)

print(f"{X.shape[0]:,} texts, {X.shape[1]:,} features, {np.count_nonzero(model.coef_):,} coefficients in use")
print(metrics.report(y_test, model.predict(words.transform(test))))
by_class = model.coef_ if len(model.coef_) > 1 else np.vstack([-model.coef_, model.coef_])
for label, coef in zip(model.classes_, by_class, strict=True):
    print(f"{label}: {', '.join(words.get_feature_names_out()[np.argsort(-coef)[:8]])}")
