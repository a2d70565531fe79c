"""Time `tuned` interleaved with MetaSchedule's best schedule, on one thread. Requires XGBoost.

python -u -m studies.meta_schedule [TRIALS] | grep 'tuned is'
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.s_tir.meta_schedule import relax_integration

from studies.ordinary import save_weights
from tvmbench import tuned
from tvmbench.case.load import load_cases
from tvmbench.reference.data import make_data
from tvmbench.worker.build.relax_module import build_graph_module

SAMPLE = "softmax[swin]", "nchw[xception]"
ROUNDS = 30


def tune_with_meta_schedule(module: Any, target: Any, trials: int, directory: str) -> Any:
    fused = relax.get_pipeline("zero")(module.clone())
    database = relax_integration.tune_relax(
        fused, {}, target, directory, trials, num_trials_per_iter=trials // 2, seed=1
    )
    return relax_integration.compile_relax(database, fused, target, {})


def time_executables(executables: list[Any], inputs: list[Any]) -> Any:
    """Assert that both `executables` match, and return seconds per call by round and executable."""
    machines = [relax.VirtualMachine(executable, tvm.cpu()) for executable in executables]
    expected, actual = (machine["main"](*inputs).numpy() for machine in machines)
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
    timers = [machine.time_evaluator("main", tvm.cpu(), number=5) for machine in machines]
    return np.array([[timer(*inputs).mean for timer in timers] for _ in range(ROUNDS)])


def main(trials: int) -> None:
    os.environ["TVM_NUM_THREADS"] = "1"
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": 1})
    for case in load_cases([Path(__file__).with_name("other_networks")]):
        if case.id.endswith(SAMPLE):
            with tempfile.TemporaryDirectory() as directory:
                weights = save_weights(case, directory)
                module, start_time = build_graph_module(case, weights), time.monotonic()
                searched_executable = tune_with_meta_schedule(module, target, trials, directory)
            search_seconds = time.monotonic() - start_time
            tuned_executable = tvm.compile(
                module, target, relax_pipeline=tuned.get_pipeline(target)
            )
            inputs = [tvm.runtime.tensor(make_data(tensor)) for tensor in case.inputs]
            times = time_executables([tuned_executable, searched_executable], inputs)
            ratio = np.median(times[:, 1] / times[:, 0])
            print(f"{case.id}: tuned is {ratio:.2f}x, after {search_seconds:.0f} s of search")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 64)
