"""Data frames with factors, and their one-hot matrices built without the package."""

import numpy as np
import pandas as pd
import scipy.sparse as sp


def make_frame(n_rows, widths, n_numbers=3, n_classes=2, seed=0, spread=0.5):
    """Numbers x0, x1, … in mixed units, then factors f0, f1, … with uneven levels; and labels."""
    random = np.random.default_rng(seed)
    numbers = random.standard_normal((n_numbers, n_rows))
    margins = random.normal(0, 0.5, (n_classes, n_numbers)) @ numbers
    columns = {f"x{j}": numbers[j] * 30.0**j + j for j in range(n_numbers)}
    for j, width in enumerate(widths):
        codes = (width * random.random(n_rows) ** 1.3).astype(int)
        margins += random.normal(0, spread, (n_classes, width))[:, codes]
        columns[f"f{j}"] = pd.Categorical.from_codes(codes, [f"v{code:06}" for code in range(width)])
    return pd.DataFrame(columns), (margins + random.gumbel(size=margins.shape)).argmax(axis=0)


def one_hot(frame, drop_first=False):
    """As CSR, with a column for each level that occurs."""
    blocks = []
    for _, column in frame.items():
        if column.dtype == "category":
            codes = pd.factorize(column, sort=True)[0]
            levels = sp.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))
            blocks.append(levels[:, int(drop_first) :])
        else:
            blocks.append(sp.csr_array(column.to_numpy(float)[:, None]))
    return sp.hstack(blocks, format="csr")
