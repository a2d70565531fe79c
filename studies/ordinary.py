"""Compile and call a variant as an ordinary benchmark does: from Python, in the same process."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm

from tvmbench.model.case import Case
from tvmbench.model.messages import BuildRequest, Settings
from tvmbench.model.variant import Variant
from tvmbench.reference.data import make_data
from tvmbench.worker.build.compilation import Compilation


def save_weights(case: Case, directory: str) -> dict[str, str]:
    """Write the weights of `case` to .npy files in `directory`, and return their paths by name."""
    paths = {tensor.name: f"{directory}/{tensor.name}.npy" for tensor in case.weights}
    for tensor in case.weights:
        np.save(paths[tensor.name], make_data(tensor))
    return paths


def lower_variant(case: Case, variant: Variant) -> Compilation:
    with tempfile.TemporaryDirectory() as directory:
        weights = save_weights(case, directory)
        compilation = Compilation(BuildRequest(case, variant, weights, Settings()))
        compilation.lower()
        return compilation


def compile_variant(case: Case, variant: Variant) -> Any:
    return lower_variant(case, variant).generate().executable


def make_callable(executable: Any, case: Case, variant: Variant) -> Callable[[], Any]:
    os.environ["TVM_NUM_THREADS"] = str(variant.threads)
    vm = tvm.relax.VirtualMachine(executable, tvm.cpu())
    arguments = [tvm.runtime.tensor(make_data(tensor)) for tensor in case.inputs]
    vm.save_function("main", "timed", *arguments, include_return=False)
    call = vm["timed"]
    call()
    return lambda: (vm, call())  # Capture `vm`, because `call` does not keep it alive.
