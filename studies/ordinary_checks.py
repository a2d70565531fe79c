"""The bundled variants as ordinary pytest tests that compile, run and compare in one process.

Unlike typical tests, the variants of a case share its data and reference values.
"""

import functools
from typing import Any

import numpy as np
import pytest
import tvm

from studies.check_speed import CASES
from studies.ordinary import compile_variant
from tvmbench.machine.description import count_cores
from tvmbench.model.variant import Variant, select_variants
from tvmbench.reference.data import make_data
from tvmbench.reference.evaluate import evaluate
from tvmbench.tvm_api.runtime import flatten_outputs

VARIANTS = [variant for variant in select_variants() if variant.threads <= count_cores()]


@functools.lru_cache(1)
def compute_data_and_reference(name: str) -> tuple[dict[str, Any], list[Any]]:
    data = {tensor.name: make_data(tensor) for tensor in CASES[name].inputs + CASES[name].weights}
    return data, evaluate(CASES[name], data)


@pytest.mark.parametrize(
    ("name", "variant"),
    [(name, v) for name, c in CASES.items() for v in c.filter_variants(VARIANTS)],
)
def test_variant(name: str, variant: Variant) -> None:
    data, expected = compute_data_and_reference(name)
    vm = tvm.relax.VirtualMachine(compile_variant(CASES[name], variant), tvm.cpu())
    tvm.get_global_func("runtime.config_threadpool")(1, variant.threads)
    actual = vm["main"](*(tvm.runtime.tensor(data[tensor.name]) for tensor in CASES[name].inputs))
    for tensor, array in zip(flatten_outputs(actual), expected, strict=True):
        np.testing.assert_allclose(tensor.numpy(), array, rtol=1e-3, atol=1e-2)
