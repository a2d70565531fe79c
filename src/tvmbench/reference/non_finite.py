"""Detects NaN and infinity in a case's inputs and weights."""

import numpy as np

from tvmbench.model.case import Case
from tvmbench.model.tensor_files import is_float
from tvmbench.reference.data import make_data


def has_non_finite_data(case: Case) -> bool:
    """Return whether any tensor contains NaN or infinity. Default data never does."""
    tensors = (t for t in case.tensors if is_float(t.dtype) and not t.is_default)
    return not all(np.isfinite(make_data(tensor, None)).all() for tensor in tensors)
