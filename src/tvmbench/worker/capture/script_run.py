"""Runs a report's code statement by statement, in a temporary directory."""

import __future__

import ast
import contextlib
import functools
import importlib
import inspect
import itertools
import os
import random
import re
import shutil
import sys
import tempfile
import traceback
import types
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from tvm import relax, s_tir

from tvmbench.model.captured import Event
from tvmbench.model.file_dependencies import find_dependencies
from tvmbench.model.script_trace import RunMode, ScriptTrace
from tvmbench.tvm_api import core
from tvmbench.tvm_api.aliases import HAS_SEPARATE_CORE
from tvmbench.tvm_api.lazy_imports import import_with_fallback
from tvmbench.tvm_api.namespaces import tirx
from tvmbench.worker.build.schedules import is_schedule_error
from tvmbench.worker.build.user_module import as_module
from tvmbench.worker.capture import api_aliases
from tvmbench.worker.capture.child_processes import inline_child_processes
from tvmbench.worker.capture.comparisons import RECORDER_NAME, ComparisonRecorder, Instrumentation
from tvmbench.worker.capture.hooks import Hooks
from tvmbench.worker.capture.module_tracking import ModuleState, ModuleTracker, StopScript
from tvmbench.worker.capture.pytest_collection import collect_tests, is_test_class
from tvmbench.worker.capture.stubs import CallLog, ExecutableStub

MODULE_KINDS = core.IRModule, relax.Function, tirx.PrimFunc
_PROGRAM_KINDS = (*MODULE_KINDS, s_tir.Schedule, relax.BlockBuilder)
# Names that reports use without importing them, each mapped to (module, attribute).
_IMPLICIT_IMPORTS = {
    **{name: ("tvm", name) for name in ("relax", "te", "topi", "tirx", "tir", "s_tir", "IRModule")},
    **{"R": ("tvm.script", "relax"), "T": ("tvm.script", "tirx"), "I": ("tvm.script", "ir")},
    **{
        "Ts": ("tvm.script", "s_tir" if HAS_SEPARATE_CORE else "tirx"),
        "tvm_tirx": ("tvm_tirx", None),
    },
    **{"tvm": ("tvm", None), "np": ("numpy", None), "rx": ("tvm", "relax")},
    **{"onnx": ("onnx", None), "helper": ("onnx", "helper"), "torch": ("torch", None)},
    **{"TensorProto": ("onnx", "TensorProto"), "pytest": ("pytest", None)},
    "from_onnx": ("tvm.relax.frontend.onnx", "from_onnx"),
    "from_exported_program": ("tvm.relax.frontend.torch", "from_exported_program"),
}
_LIBRARIES = "onnx", "torch", "tflite", "tensorflow", "pytest", "tvm.testing", "tvm_tirx.testing"


class _AssertRemover(ast.NodeTransformer):
    """Replaces each `assert` by the evaluation of its condition, ignoring the result and errors."""

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        ignore = ast.ExceptHandler(ast.Name("Exception", ast.Load()), None, [ast.Pass()])
        return ast.copy_location(ast.Try([ast.Expr(node.test)], [ignore], [], []), node)


def import_libraries(code: str) -> None:
    """Import the libraries that `code` names, so that they can be seeded and patched."""
    for name in _LIBRARIES:
        if name in code:
            with contextlib.suppress(ImportError):  # the script's import will report it
                import_with_fallback("pytest" if name.endswith(".testing") else name)
                importlib.import_module(name)
    if re.search(r"frontend\.torch|from_fx|from_exported_program", code):
        with contextlib.suppress(ImportError):  # it imports most of PyTorch
            importlib.import_module("tvm.relax.frontend.torch")


class ScriptRun:
    """Runs the code in `file` up to the event `until`, with seeded random number generators."""

    def __init__(
        self,
        file: Path,
        until: Event | None = None,
        fatal: Collection[Event] = (),
        mode: RunMode = RunMode.CAPTURE,
    ) -> None:
        code = file.read_text(encoding="utf-8")
        self._rewritten_code = api_aliases.rewrite_api_names(code)
        self.faults: list[str] = []
        self.is_valid = True
        self.scopes: list[Mapping[str, Any]] = []
        """The global variables, and the local variables of each function call at its return."""
        self.placeholder_target = core.Target("llvm")
        self.implicit_vm_state = ModuleState((0, 0), None)
        """Records the first call of `vm`, if the script uses that variable without defining it."""
        self.implicit_vm_calls: list[ModuleState] = []
        """The subsequent calls of that `vm` with different arguments."""
        self._is_executing = mode is RunMode.EXECUTE
        self._log = CallLog(mode)
        self._called: set[str] = set()
        self._errors: dict[Event, Exception] = {}
        with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
            for attached in find_dependencies(code, file.parent):
                copy = Path(directory, attached.relative_to(file.parent))
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(attached, copy)
            (script := Path(directory, "reported_code.py")).write_text(
                self._rewritten_code, "utf-8"
            )
            stack.callback(os.chdir, Path.cwd())
            os.chdir(directory)
            self._script, self.tracker = str(script), ModuleTracker(str(script), until)
            self._seed_libraries(stack)
            self.hooks = stack.enter_context(Hooks(self.tracker, code, fatal, self._log))
            self.hooks.replace_test_environment()
            if not self._is_executing:
                self.hooks.patch_tvm()
            self._recorder = stack.enter_context(
                ComparisonRecorder(self._script, self._log.calls, self._is_executing)
            )
            inline_child_processes(stack, functools.partial(self._try_run, affects_program=False))
            api_aliases.install_old_names(code)
            with contextlib.suppress(StopScript):
                self._run(self._create_namespace(stack))
        self._add_schedules()

    @property
    def trace(self) -> ScriptTrace:
        return ScriptTrace(self._log.calls, self._recorder.comparisons)

    @property
    def uses_frontend(self) -> bool:
        """Whether a frontend may have built the script's modules."""
        names = r"\b(relax\.frontend|from_(onnx|exported_program|fx|tflite|stablehlo)|export_tvm)\b"
        return bool(re.search(names, self._rewritten_code))

    def _seed_libraries(self, stack: contextlib.ExitStack) -> None:
        random.seed(0)
        np.random.seed(0)
        generator, seeds = np.random.default_rng, itertools.count()

        def make_seeded_rng(seed: Any = None) -> Any:
            return generator(next(seeds) if seed is None else seed)

        stack.enter_context(mock.patch.object(np.random, "default_rng", make_seeded_rng))
        import_libraries(self._rewritten_code)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
            torch.manual_seed(0)

    def _create_namespace(self, stack: contextlib.ExitStack) -> dict[str, Any]:
        main = types.ModuleType("__main__")
        names = vars(main)
        names.update(
            __file__=self._script,
            target=self.placeholder_target,
            vm=ExecutableStub(self.implicit_vm_state, self.implicit_vm_calls, self._log),
        )
        names[RECORDER_NAME] = self._recorder
        names.update(dev=core.get_cpu(), device=core.get_cpu())
        for name, (module, member) in _IMPLICIT_IMPORTS.items():
            if re.search(rf"(?<![\w.]){name}[.(]", self._rewritten_code):
                with contextlib.suppress(ImportError):
                    imported = import_with_fallback(module)
                    names[name] = getattr(imported, member) if member else imported
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = main
        stack.enter_context(mock.patch.object(sys, "argv", [self._script]))
        stack.enter_context(mock.patch.object(sys, "path", [*sys.path, str(Path.cwd())]))
        return names

    def _run(self, names: dict[str, Any]) -> None:
        text = Path(self._script).read_text(encoding="utf-8")
        is_lazy = "from __future__ import annotations" in text
        flags = __future__.annotations.compiler_flag if is_lazy else 0
        self.scopes.append(names)
        tree = Instrumentation().visit(ast.parse(text))
        if not self._is_executing:
            tree = _AssertRemover().visit(tree)
        for statement in ast.fix_missing_locations(tree).body:
            code = compile(ast.Module([statement], []), self._script, "exec", flags, True)
            used = (names.get(n.id) for n in ast.walk(statement) if isinstance(n, ast.Name))
            is_print = ast.unparse(statement).startswith("print(")
            affects_program = not is_print and any(
                isinstance(value, _PROGRAM_KINDS) for value in used
            )
            self._try_run(functools.partial(exec, code, names), affects_program)
        for test in collect_tests(names, self._called):
            self._try_run(test, affects_program=False)
        self.scopes += (vars(value) for name, value in names.items() if is_test_class(name, value))

    def _trace(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if frame.f_code.co_filename != self._script:
            return None
        frame.f_trace_lines = False
        if event == "return" and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            self._called.add(frame.f_code.co_name)
            self.scopes.append(dict(frame.f_locals))
        return self._trace

    def _try_run(self, run: Callable[[], object], affects_program: bool) -> bool:
        """Call `run`, which executes a statement or a test, and return whether it succeeded.

        `affects_program` is true if subsequent statements may use a module that it modifies.
        """
        checkpoint, outer_tracer = (len(self.tracker.states), len(self.scopes)), sys.gettrace()
        sys.settrace(self._trace)
        try:
            run()
        except (StopScript, KeyboardInterrupt):
            raise
        except BaseException as error:
            self._handle_error(error, affects_program, checkpoint)
            return isinstance(error, SystemExit) and not error.code
        finally:
            sys.settrace(outer_tracer)
        return True

    def _handle_error(
        self, error: BaseException, affects_program: bool, checkpoint: tuple[int, int]
    ) -> None:
        """Record or ignore `error`. `checkpoint` has the state and scope counts to roll back to."""
        if isinstance(error, AssertionError | SystemExit):
            return  # the script is checking the stubs' placeholder outputs
        if isinstance(error, Exception) and is_schedule_error(error) and self.hooks.schedules:
            self._errors.setdefault(self.hooks.schedules[-1][0], error)
            raise StopScript from None
        has_called = any(state.arguments is not None for state in self.tracker.states)
        if self.hooks.failure_count or (
            has_called and not affects_program and not is_missing_name(error)
        ):
            return  # the cause may be a placeholder output or a failed TVM call
        self.faults.append(self._describe_error(error))
        state_count, scope_count = checkpoint
        if not any(state.is_compiled for state in self.tracker.states[state_count:]):
            del self.tracker.states[state_count:], self.scopes[scope_count:]
            self.is_valid &= not affects_program or any(
                state.is_compiled for state in self.tracker.states
            )

    def _describe_error(self, error: BaseException) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.line for frame in frames if frame.filename == self._script]
        message = f"{type(error).__name__}: {str(error).strip()}"
        cause = message.partition("\n")[0].rstrip(": ")[:300]
        return f"`{lines[-1]}` raised {cause}" if lines else cause

    def _add_schedules(self) -> None:
        """Add a `ModuleState` for each schedule that the script created.

        `has_successor` is set if all the schedule's functions appear in other tracked modules.
        """
        roots = [state.root for state in self.tracker.states if state.root is not None]
        bodies = [function.body for root in roots for function in root.functions.values()]
        for event, schedule in self.hooks.schedules:
            module, error = as_module(schedule), self._errors.get(event)
            scheduled_bodies = (function.body for function in module.functions.values())
            has_successor = not error and all(
                any(map(body.same_as, bodies)) for body in scheduled_bodies
            )
            self.tracker.states.append(
                ModuleState(event, module, module, error=error, has_successor=has_successor)
            )


def is_missing_name(error: BaseException) -> bool:
    in_a_module = isinstance(error, AttributeError) and inspect.ismodule(error.obj)
    return in_a_module or isinstance(error, ImportError | NameError)
