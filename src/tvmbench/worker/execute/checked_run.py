"""Run a program with checks for unwritten memory, out-of-bounds accesses and nondeterminism."""

import platform
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from tvmbench.ipc.server import report_progress
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.messages import POISON, Launch, Memory, Trace
from tvmbench.model.result import Fault, Finding
from tvmbench.model.tensor_files import load_array
from tvmbench.tvm_api.failure_attribution import attribute_failures
from tvmbench.tvm_api.launches import BUILTIN_PREFIX, LaunchFilter
from tvmbench.tvm_api.runtime import (
    LIBC,
    as_array,
    describe_memory,
    flatten_outputs,
    is_tensor,
    load_tensor,
    save_outputs,
    start_threads,
)
from tvmbench.worker.execute.guard_pages import (
    ALLOC_TENSOR,
    GuardedBuffer,
    copy_arguments,
    poison_tensor,
)
from tvmbench.worker.inspect.launch_metrics import make_overwrite_finding

_M_PERTURB = -6  # the `mallopt` parameter that makes glibc fill new allocations
# The program is called again at least once, and then until one of these limits is reached.
_REPEAT_SECONDS = 0.02
_MAX_CALL_COUNT = 20


@dataclass(frozen=True)
class _GuardedLaunch:
    """A kernel's run on guarded copies of its arguments."""

    name: str
    outputs: Sequence[tuple[GuardedBuffer, Any]]
    """The copy and the original of each writable argument."""


def _count_differences(a: npt.NDArray[Any], b: npt.NDArray[Any]) -> int:
    """Return the number of elements whose bit patterns differ between `a` and `b`."""
    a_bits, b_bits = (array.reshape(-1).view(f"u{array.itemsize}") for array in (a, b))
    return int(np.count_nonzero(a_bits != b_bits)) if a.shape == b.shape else a.size


class CheckedRun:
    """Runs each kernel twice in the first call: on guarded copies, then on its real arguments.

    If `guarded` is false, the guard pages are accessible. A crash that occurs only with `guarded`
    is therefore an out-of-bounds access. `is_inplace` allows the program to write to its inputs.
    """

    def __init__(
        self, vm: Any, launches: LaunchFilter, threads: int, guarded: bool, is_inplace: bool = False
    ) -> None:
        self._vm, self._launches = vm, launches
        self._guarded, self._is_inplace = guarded, is_inplace
        self._is_dry_run, self._is_first_call = False, True
        self.has_launched = False
        self._allocated: list[Memory] = []
        self._builtin_calls: list[str] = []
        self._bounds_findings: list[Finding] = []
        self._guarded_launch: _GuardedLaunch | None = None
        self._nondeterminism: Finding | None = None
        # Several checks run concurrently, so idle pool threads must sleep and not spin.
        start_threads(threads, TVM_THREAD_POOL_SPIN_COUNT="0")

    def run(self, inputs: Sequence[str], directory: str | None) -> Trace:
        """Report each `Launch` of the first call as it starts, and save the outputs in `directory`.

        If `directory` is None, the kernels are stubs, and only the launches are recorded.
        """
        self._is_dry_run = directory is None
        arguments = list(map(load_tensor, inputs))
        if platform.libc_ver()[0] == "glibc":
            LIBC.mallopt(_M_PERTURB, POISON ^ 0xFF)  # poisons the kernels' workspaces
        self._vm.set_instrument(self._on_vm_call)
        results = self._call(arguments)
        outputs = save_outputs(list(map(as_array, results)), directory) if directory else ()
        described = tuple(map(self._describe_tensor, results))
        del results  # returns their memory to TVM's pool, as a real caller does
        if outputs and not (self._bounds_findings or self._nondeterminism):
            self._nondeterminism = self._check_repeated_calls(inputs, arguments, outputs)
        return Trace(
            tuple(map(self._describe_tensor, arguments)),
            tuple(self._allocated),
            described,
            outputs,
            tuple(self._bounds_findings),
            self._nondeterminism,
            tuple(self._builtin_calls),
        )

    def _call(self, arguments: Sequence[Any]) -> list[Any]:
        with attribute_failures():
            return list(flatten_outputs(self._vm["main"](*arguments)))

    def _check_repeated_calls(
        self, inputs: Sequence[str], arguments: Sequence[Any], outputs: Sequence[str]
    ) -> Finding | None:
        """Return a finding if a repeated call does not reproduce the saved `outputs`.

        Repeated calls do not fill buffers with `POISON`, so these hold data from previous calls.
        """
        self._is_first_call = False
        first_outputs = list(map(load_array, outputs))
        deadline = time.perf_counter() + _REPEAT_SECONDS
        for call_number in range(2, _MAX_CALL_COUNT + 1):
            if self._is_inplace:
                arguments = list(map(load_tensor, inputs))
            results = map(as_array, self._call(arguments))
            if count := sum(map(_count_differences, first_outputs, results)):
                message = "a later call gives other values than the first, on the same inputs"
                evidence = (f"in call {call_number}, {count:,} elements differ",)
                return Finding("values", message, evidence, kind=Fault.NONDETERMINISTIC)
            if time.perf_counter() > deadline:
                break
        return None

    def _describe_tensor(self, tensor: Any) -> Memory:
        memory = describe_memory(tensor)
        writable = self._is_inplace or any(
            allocation.address <= memory.address <= allocation.address + allocation.size
            for allocation in reversed(self._allocated)
        )
        return replace(memory, read_only=not writable)

    def _on_vm_call(self, function: Any, name: str, before: bool, result: Any, *args: Any) -> int:
        if not self._is_first_call:
            return 0
        if before and name.startswith(BUILTIN_PREFIX):
            self._builtin_calls.append(name.removeprefix(BUILTIN_PREFIX))
        if name == ALLOC_TENSOR and not before:
            if min(result.shape, default=0) < 0:
                raise WorkerFailure(
                    f"allocates a tensor of the negative shape {list(result.shape)}"
                )
            self._allocated.append(self._describe_tensor(result))
            poison_tensor(result)
        elif before and (launch := self._launches.match_launch(function, name, args)):
            self._launch_on_guarded_copies(*launch)
        elif self._guarded_launch:
            self._compare_with_copies(self._guarded_launch)
            self._guarded_launch = None
        return 0  # VMInstrumentReturnKind.NO_OP

    def _launch_on_guarded_copies(self, kernel: Any, name: str, args: Sequence[Any]) -> None:
        self.has_launched = True
        memories = {
            i: self._describe_tensor(value) for i, value in enumerate(args) if is_tensor(value)
        }
        described = [memories.get(i, value) for i, value in enumerate(args)]
        report_progress(
            Launch(name, tuple(a for a in described if isinstance(a, Memory | int | float)))
        )
        if self._is_dry_run:
            return
        copied_arguments, copies = copy_arguments(args, self._guarded)
        kernel(*copied_arguments)
        for index, copy in copies.items():
            if side := copy.find_overrun():
                message = f"{name} writes {side} of its argument {index + 1}"
                self._bounds_findings.append(Finding("bounds", message))
            if memories[index].read_only and _count_differences(copy.array, as_array(args[index])):
                self._bounds_findings.append(make_overwrite_finding(name, index))
        # Aliased arguments get separate copies, so their results can't be compared.
        if len({memories[index].address for index in copies}) == len(copies):
            outputs = [(copy, args[i]) for i, copy in copies.items() if not memories[i].read_only]
            self._guarded_launch = _GuardedLaunch(name, outputs)

    def _compare_with_copies(self, launch: _GuardedLaunch) -> None:
        count = sum(_count_differences(copy.array, as_array(x)) for copy, x in launch.outputs)
        if count and not self._nondeterminism:
            message = f"{launch.name} gives other values when it runs again on the same inputs"
            evidence = (f"{count:,} elements differ",)
            self._nondeterminism = Finding("values", message, evidence, kind=Fault.NONDETERMINISTIC)
