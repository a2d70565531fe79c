"""`check_module`, which applies a case's checks to a module that a test has built."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pytest

from tvmbench.case.load import load_table
from tvmbench.checking.case_run import CaseRun
from tvmbench.checking.oracle import Oracle
from tvmbench.checking.suite import validate_setup
from tvmbench.environments.installs import find_environment
from tvmbench.environments.tvm_worker import Worker
from tvmbench.measuring.timing import Timings
from tvmbench.model.case import Case
from tvmbench.model.errors import InvalidCase, SetupError
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.graph import list_symbols
from tvmbench.model.messages import DEFAULT_TIMEOUT, Signature
from tvmbench.model.outcome import Outcome
from tvmbench.model.result import Result
from tvmbench.model.tensor_files import widen_narrow_floats
from tvmbench.model.variant import Fusion, Schedule, Target, Variant
from tvmbench.pytest_plugin import running_tests
from tvmbench.pytest_plugin.options import get_sampling_budget, get_settings, record_time
from tvmbench.reference.evaluate import make_function_reference
from tvmbench.report.terminal import format_failure

_TIMED_MODULES = pytest.StashKey[int]()
_LOADER_SOURCE = "from tvmbench.worker.build.user_module import unpickled\n"


class CheckFailed(AssertionError):
    """Raised by `check_module` when a check fails or can't be made."""

    def __init__(self, result: Result) -> None:
        super().__init__(format_failure(result, None))
        self.result = result


def check_module(
    module: Any,
    reference: Callable[..., Any],
    inputs: Sequence[npt.ArrayLike] | None = None,
    *,
    outputs: int = 1,
    expect: Mapping[str, Any] | None = None,
    threads: int = 1,
    timeout: float | None = None,
) -> Result:
    """Compile `module` unchanged, in a worker, and check its bounds, values and metrics.

    `module` is a PrimFunc whose last `outputs` parameters are its results, or an IRModule of one,
    or an IRModule with a Relax `main`. `reference` takes the inputs as NumPy arrays and returns the
    result, or a tuple of them. `inputs` defaults to random data. `expect` has the format of one
    `expect` row in a case file. Raises `CheckFailed` unless every check ran and passed.

    Under pytest, it uses `--tvm` and the plugin's other options.
    """
    test, variant = _get_running_test(), Variant(Target.CPU, Fusion.PLAIN, Schedule.STOCK, threads)
    sampling_budget = get_sampling_budget(test.config) if test else None
    with _start_worker(test, variant, timeout) as worker:
        try:
            case = _make_case(worker, module, inputs, outputs, expect)
        except InvalidCase as error:
            raise ValueError(str(error)) from None
        validate_setup([], worker)
        oracle = Oracle(case, worker, functools.partial(make_function_reference, reference))
        with contextlib.closing(oracle), CaseRun(worker, case, oracle) as run:
            result = run.check(variant)
            if sampling_budget:
                result = Timings().time_result(run, result, sampling_budget)
    if result.outcome is not Outcome.PASSED:
        raise CheckFailed(result)
    if test and sampling_budget:
        number = test.stash[_TIMED_MODULES] = test.stash.get(_TIMED_MODULES, 0) + 1
        benchmark = test._request.getfixturevalue("benchmark")
        record_time(
            benchmark, result, worker.installation, f" (module {number})" if number > 1 else ""
        )
    return result


def _get_running_test() -> pytest.Function | None:
    return next((test for test in running_tests[-1:] if isinstance(test, pytest.Function)), None)


def _start_worker(test: pytest.Function | None, variant: Variant, timeout: float | None) -> Worker:
    if not test:
        return Worker(find_environment(None), timeout or DEFAULT_TIMEOUT)
    config = test.config
    for_gpu = config.getoption("tvm_target") == [Target.CUDA]  # CUDA options don't apply here
    return Worker(
        find_environment(config.getoption("tvm")),
        timeout or config.getoption("tvm_timeout"),
        None if for_gpu else get_settings(config, [variant]),
    )


def _make_case(
    worker: Worker,
    module: Any,
    inputs: Sequence[npt.ArrayLike] | None,
    outputs: int,
    expect: Mapping[str, Any] | None,
) -> Case:
    """Pickle `module` to a file, and return a case that loads it."""
    (file := worker.scratch_directory / "module.pickle").write_bytes(pickle.dumps(module))
    (worker.scratch_directory / "module_loader.py").write_text(_LOADER_SOURCE)
    table: dict[str, Any] = {"module": "module_loader.py:unpickled", "params": {"file": str(file)}}
    load = functools.partial(load_table, worker.scratch_directory / "check_module.toml", "main")
    try:
        signature, is_kernel = worker.call_in_child(
            lambda x: x.read_signature(load({**table, "inputs": {}}))
        )
    except WorkerFailure as failure:
        raise SetupError(
            f"TVM {worker.installation.version} can't read this module, which another TVM has "
            f"built ({failure}); run pytest itself with the TVM that is to be checked"
        ) from None
    if is_kernel and not 0 < outputs <= len(signature):
        raise InvalidCase(f"outputs must be from 1 to {len(signature)}, the number of buffers")
    tensors = _make_input_table(worker, signature[:-outputs] if is_kernel else signature, inputs)
    return load({**table, "inputs": tensors, "expect": [dict(expect)] if expect else []})


def _make_input_table(
    worker: Worker, signature: Signature, inputs: Sequence[npt.ArrayLike] | None
) -> dict[str, Any]:
    if not signature or (inputs is not None and len(inputs) != len(signature)):
        raise InvalidCase(
            f"the module has {len(signature)} inputs; it needs at least one, and data for each"
        )
    tensors = {}
    for index, (name, dtype, dims) in enumerate(signature):
        shape, source = None if list_symbols(dims) else dims, {}
        if inputs is not None:
            array = np.asarray(inputs[index])
            if array.dtype != dtype or shape not in (None, array.shape):
                raise InvalidCase(f"{name} is {dtype}{shape}, not {array.dtype}{array.shape}")
            shape, source = array.shape, {"file": f"input{index}.npy"}
            np.save(worker.scratch_directory / source["file"], widen_narrow_floats(array))
        elif shape is None:
            raise InvalidCase(f"{name} has a symbolic shape, so `inputs` is required")
        tensors[f"input_{index}"] = {"type": f"{dtype}{list(shape)}", **source}
    return tensors
