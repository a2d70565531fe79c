"""Loads a program on a GPU or a remote device, and handles the loss of the device."""

from collections.abc import Callable, Sequence

from tvmbench.ipc.process import WorkerProcess
from tvmbench.ipc.protocols import Runnable, TimesOnDevice
from tvmbench.model.failures import Crash, DeviceLost, WorkerFailure
from tvmbench.model.messages import Placement


def load_on_device(
    program: WorkerProcess[Runnable], inputs: Sequence[str], placement: Placement
) -> WorkerProcess[TimesOnDevice]:
    """Fork a process that loads `program` on a device.

    No kernel has run yet, so a failure is reported as a harness error and not as a TVM defect.
    """
    try:
        return program.fork(
            lambda server: server.start_device_run(inputs, placement, program.extra_timeout)
        )
    except WorkerFailure as failure:
        if not failure.by_tvm:
            raise
        raise WorkerFailure(f"getting a device: {failure}", failure.evidence, False) from None


def retry_on_device_loss[T](job: Callable[[], T]) -> T:
    """Call `job`, and retry it once after `DeviceLost`.

    A crashing program also kills TVM's RPC server, so a second loss is reported as a `Crash`.
    """
    try:
        return job()
    except DeviceLost as first:
        try:
            return job()
        except DeviceLost as second:
            raise Crash(f"{first} running it, and then {second}") from None
        except WorkerFailure as failure:
            raise Crash(f"{first}; then {failure}", (), failure.by_tvm) from None
