"""Compare the duration of `tvmbench check` with ordinary pytest tests, and measure its overhead.

python -m studies.check_speed
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tvmbench.case.load import load_cases
from tvmbench.machine.description import count_cores
from tvmbench.model.messages import Stage
from tvmbench.model.variant import select_variants

# Exclude defects that may crash, because the ordinary tests share one process.
CASES = {
    case.id: case
    for case in load_cases()
    if any(map(case.only.matches, select_variants()))
    and not any({"bounds", "run"} & set(row.fails) for row in case.known)
    and not any("compile" in row.fails and "target" not in row.where.axes for row in case.known)
}


def time_module(*arguments: str) -> tuple[float, float]:
    """Run `python -m <arguments>`, and return its wall-clock seconds and CPU seconds."""
    start_time, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    variables = os.environ | {"TVM_NUM_THREADS": str(count_cores()), "OPENBLAS_NUM_THREADS": "1"}
    completed_process = subprocess.run(
        [sys.executable, "-m", *arguments], env=variables, capture_output=True
    )
    print("  ", completed_process.stdout.decode().strip().splitlines()[-1], flush=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.monotonic() - start_time, sum(after[:2]) - sum(before[:2])


def measure_minimum_cpu_seconds(saved: Path) -> float:
    """Return the CPU seconds that TVM and the reference need to reproduce the results in `saved`.

    Each build is lowered. Each distinct program is emitted as machine code and assembly, and run.
    """
    start_time = time.process_time()
    import tvm

    from studies.ordinary import lower_variant
    from tvmbench.reference.data import make_data
    from tvmbench.reference.evaluate import make_graph_reference
    from tvmbench.reference.tolerance import ExpectedOutputs
    from tvmbench.reference.validation import validate_case
    from tvmbench.storage.result_files import load_run

    results = load_run(saved).results
    for name, case in CASES.items():
        validate_case(case)
        data = {tensor.name: make_data(tensor) for tensor in case.inputs + case.weights}
        expected = ExpectedOutputs(make_graph_reference(case, data), data)
        machines, builds, programs = {}, set(), set()
        for result in (r for r in results if r.case == name and r.program):
            code = str(result.program).partition("-")[0]
            if result.variant.build_key not in builds:
                program = lower_variant(case, result.variant)
                if code not in machines:
                    generated = program.generate()
                    machines[code] = tvm.relax.VirtualMachine(generated.executable, tvm.cpu())
                    generated.get_source(Stage.ASM)
            if result.program not in programs:
                actual = machines[code]["main"](
                    *(tvm.runtime.tensor(data[t.name]) for t in case.inputs)
                )
                expected.compare(
                    [
                        tensor.numpy()
                        for tensor in ([actual] if hasattr(actual, "numpy") else actual)
                    ]
                )
            builds.add(result.variant.build_key)
            programs.add(result.program)
    return time.process_time() - start_time


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        saved = Path(directory, "check.json")
        check_seconds, cpu_seconds = time_module(
            "tvmbench", "check", *(f"-k{name}" for name in CASES), f"--json={saved}"
        )
        pytest_seconds, _ = time_module(
            "pytest", "-q", "--tb=no", str(Path(__file__).with_name("ordinary_checks.py"))
        )
        speedup = pytest_seconds / check_seconds
        print(f"check: {check_seconds:.0f} s; pytest: {pytest_seconds:.0f} s; {speedup:.2f}x")
        overhead = 1 - measure_minimum_cpu_seconds(saved) / cpu_seconds
        print(f"of {cpu_seconds:.0f} s of CPU time, {overhead:.0%} is harness overhead")


if __name__ == "__main__":
    main()
