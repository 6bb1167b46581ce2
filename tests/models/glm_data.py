"""One small data set for the tests of regression inference, which thereby share their programs."""

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import special

_rng = np.random.default_rng(3)
X = _rng.normal(size=(60, 3))
DESIGN, Z = sm.add_constant(X), 0.5 + X @ [0.5, -0.3, 0.0]
PRECISIONS, FREQUENCIES = _rng.uniform(0.3, 3, 60), _rng.integers(1, 4, 60)
COUNTS = 1.0 * _rng.negative_binomial(2, 2 / (2 + 2 * np.exp(Z)))
FLAGS = 1.0 * (_rng.random(60) < special.expit(Z))
SIZES = _rng.gamma(3 * PRECISIONS, np.exp(Z / 3) / (3 * PRECISIONS))
CLASSES, CLUSTERS = _rng.integers(0, 3, 60), _rng.integers(0, 12, 60)
FRAME = pd.DataFrame(
    {
        "x": X[:, 0],
        "site": _rng.choice(list("abc"), 60),
        "count": COUNTS,
        "size": SIZES,
        "precision": PRECISIONS,
        "school": [f"school {code}" for code in CLUSTERS],
    }
)
# The last column marks some rows whose counts are all 0.
SEPARATED_X = np.column_stack([X[:, :2], np.arange(60) < 5])
SEPARATED_COUNTS = np.where(np.arange(60) < 5, 0.0, COUNTS)
ALIASED_X = np.column_stack([X[:, :2], X[:, 0] - X[:, 1]])


def fit_statsmodels(y, family, design=DESIGN, fit_options=None, **options):
    model = sm.GLM(y, design, family, **options)
    return model.fit(tol=1e-13, tol_criterion="params", maxiter=300, **(fit_options or {}))


def compute_difference(function, x, direction, step=1e-5):
    """The central difference of `function` at `x`."""
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)
