"""The functions and attributes that a stored expression may use without the caller passing them.

None of them reads or writes a file, imports a module, or looks up a name that it is given. The
names are part of the file format, so entries may be added but not removed.
"""

import builtins

import numpy as np

from ...data.formulas.expressions import FUNCTIONS

_TRANSFORMS = """
    C I bs cc center cr cs exp exp10 exp2 hashed lag log log10 log2 poly scale standardize
"""
_PYTHON = "abs bool float int len max min pow range round str sum"
# In addition to every ufunc.
_NUMPY = """
    around array asarray clip column_stack digitize e float32 float64 inf int32 int64 interp isin
    max mean median min nan nan_to_num nanmax nanmean nanmedian nanmin nanstd ones_like percentile
    pi quantile round select std sum var where zeros_like
"""
BUILTINS: dict[str, object] = (
    {name: FUNCTIONS[name] for name in _TRANSFORMS.split()}
    | {name: getattr(builtins, name) for name in _PYTHON.split()}
    | {f"np.{name}": getattr(np, name) for name in _NUMPY.split()}
    | {f"np.{name}": value for name, value in vars(np).items() if isinstance(value, np.ufunc)}
)

_ATTRIBUTES = """
    abs add astype between clip diff div eq fillna ge gt isin isna le lt map mask max mean median
    min mul ne notna pct_change pow quantile replace rolling round shift std sub sum to_numpy values
    var where
    cat codes
    str contains endswith len lower slice startswith strip upper
    dt date day day_name day_of_week day_of_year dayofweek dayofyear days hour minute month
    month_name quarter second seconds total_seconds weekday year
"""
ATTRIBUTES = frozenset(_ATTRIBUTES.split())
