"""`tvmbench doctor`."""

from concurrent.futures import ThreadPoolExecutor

from tvmbench.cli.command_registry import print_lines, register_command
from tvmbench.cli.option_groups import Setup
from tvmbench.model.capabilities import PURPOSES, Capability
from tvmbench.model.errors import Exit

_CORE_PURPOSE = "values, kernel counts, copy kernels, code hashes and times of graphs"


@register_command("doctor", without=["target_config", "pipeline", "rpc", "compile_only"])
def doctor(setup: Setup) -> Exit:
    """List tvmbench's capabilities with a TVM, and the cause of each missing one."""
    from tvmbench.machine.description import count_cores
    from tvmbench.report import command_text, formatting

    with setup.start_worker([]) as worker, ThreadPoolExecutor(count_cores()) as pool:
        tvm = worker.installation
        print_lines(
            formatting.format_installation(tvm),
            f"FFI {tvm.ffi}, LLVM {tvm.llvm}, Python {tvm.python}, processor {tvm.cpu}\n",
        )
        core_failure = worker.get_core_failure()
        rows: list[tuple[str, str, str, object]] = [
            ("core", "fails" if core_failure else "ok", _CORE_PURPOSE, core_failure)
        ]
        causes = list(pool.map(worker.get_self_test_failure, Capability))
        for capability, cause in zip(Capability, causes, strict=True):
            status = (
                "missing" if worker.get_missing_cause(capability) else "fails" if cause else "ok"
            )
            rows.append((capability, status, PURPOSES[capability], cause))
    print(command_text.format_capabilities(rows))
    return Exit.INCONCLUSIVE if core_failure else Exit.OK
