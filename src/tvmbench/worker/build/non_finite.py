"""The `tuned` pipeline for data that contains NaN or infinity.

Winograd's transforms propagate such a value to a whole tile, and turn infinity into NaN.
`tuned` is imported inside the functions, because the rest of tvmbench must work without it.
"""

from typing import Any

import numpy as np

from tvmbench.model.messages import TVMBENCH_PASS_PREFIX
from tvmbench.tvm_api import compat, core
from tvmbench.tvm_api.pass_lists import bind_passes, build_default_pipeline

_WINOGRAD_PASS = f"{TVMBENCH_PASS_PREFIX}winograd"
_WINOGRAD_DTYPES = "float32", "float16"


def has_non_finite_weights(module: core.IRModule) -> bool:
    """Return whether a non-scalar constant of `module` contains NaN or infinity.

    Scalars are ignored, since an infinite scalar is usually a bound of `clip`.
    """
    from tvmbench.tuned.core.rewriting import iter_bound_values

    arguments = (arg for call in iter_bound_values(module) for arg in getattr(call, "args", ()))
    tensors = map(compat.get_constant_tensor, filter(compat.is_constant, arguments))
    arrays = (
        tensor.numpy()
        for tensor in tensors
        if str(getattr(tensor, "dtype", "")) in _WINOGRAD_DTYPES
    )
    return any(array.size > 1 and not np.isfinite(array).all() for array in arrays)


def get_pipeline_without_winograd(target: Any, fusion: bool = True, threads: int = 0) -> Any:
    """Return `tuned.get_pipeline(target, fusion, threads)` without `WinogradConv2d`."""
    from tvmbench import tuned

    rewrites = [step for step in tuned.before_legalization() if step.info.name != _WINOGRAD_PASS]
    schedules = tuned.after_fusion(threads, target)
    return build_default_pipeline(target, bind_passes(rewrites, target), schedules, fusion)
