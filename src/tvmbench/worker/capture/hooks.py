"""Intercepts a script's calls of TVM. Frontends, schedules and passes run; compilers do not."""

import contextlib
import copy
import functools
import importlib
import inspect
import itertools
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import tvm
from tvm import relax, s_tir

from tvmbench.ipc.server import report_progress
from tvmbench.model.captured import Event
from tvmbench.model.pass_tracking import AppliedPass, format_pass_call
from tvmbench.tvm_api import core
from tvmbench.tvm_api.aliases import HAS_SEPARATE_CORE
from tvmbench.tvm_api.lazy_imports import import_with_fallback
from tvmbench.tvm_api.lookup import CORE_PACKAGE, find_required
from tvmbench.tvm_api.namespaces import ir, tirx
from tvmbench.tvm_api.traversal import UnsupportedConstruct
from tvmbench.worker.build.user_module import get_signature
from tvmbench.worker.capture.converters import CONVERTERS, Conversion
from tvmbench.worker.capture.module_tracking import ModuleState, ModuleTracker
from tvmbench.worker.capture.stubs import CallLog, ExecutableStub

_DEFAULT_PIPELINES = None, "default", "default_build"
_FRONTENDS = {"onnx": "from_onnx", "torch": "from_exported_program"}


def _get_signature(module: core.IRModule) -> object:
    with contextlib.suppress(UnsupportedConstruct, ValueError):
        return [(dtype, dims) for _, dtype, dims in get_signature(module)]
    return None


class Hooks(contextlib.ExitStack):
    """A context manager that patches TVM's entry points to report to `tracker`.

    The events in `fatal` crashed or hung a previous process, so they are recorded but not executed.
    """

    def __init__(
        self, tracker: ModuleTracker, code: str, fatal: Collection[Event], log: CallLog
    ) -> None:
        super().__init__()
        self._tracker, self._fatal, self._log = tracker, fatal, log
        self._steps: dict[int, tuple[Any, Callable[[], list[AppliedPass]]]] = {}
        self.schedules: list[tuple[Event, s_tir.Schedule]] = []
        self.feeds: list[dict[str, Any]] = []
        self.failure_count = 0
        """The number of failed TVM calls. After the first, the script's errors are ignored."""
        self._is_in_tvm = False
        self._code = code

    def patch_tvm(self) -> None:
        """Patch TVM's entry points, and disable assertions that `ComparisonRecorder` ignores."""
        code = self._code
        self._install_pass_hooks()
        self._install_compile_hooks()
        self._wrap(s_tir.Schedule, "__init__", self._on_create_schedule)
        self._wrap(s_tir.Schedule, "copy", self._on_copy_schedule)
        for library, function in _FRONTENDS.items():
            if function in code:
                import_with_fallback(library)
                frontend = importlib.import_module(f"tvm.relax.frontend.{library}")
                self._wrap(frontend, function, self._on_frontend, everywhere=True)
        for function, converter in CONVERTERS.items():
            if function in code:
                with contextlib.suppress(
                    ImportError, AttributeError
                ):  # the script's import fails too
                    frontend = importlib.import_module(f"tvm.relax.frontend.{converter.package}")
                    hook = functools.partial(self._on_converter, function)
                    self._wrap(frontend, function, hook, everywhere=True)
        self._wrap(relax.frontend, "detach_params", self._on_detach_params, everywhere=True)
        if "onnxruntime" in code:
            self._wrap(
                import_with_fallback("onnxruntime").InferenceSession, "run", self._on_session_run
            )
        names = "approx_equal", "array_almost_equal_nulp", "array_less", "array_max_ulp"
        assertions = [(np.testing, f"assert_{name}") for name in names]
        assertions.append((find_required("ir"), "assert_structural_equal"))
        if pytest := sys.modules.get("pytest"):
            assertions.append((pytest, "skip"))
        for owner, name in assertions:
            self._patch(owner, name, lambda *_, **__: None)

    def _patch(self, owner: Any, name: str, value: Any) -> None:
        self.enter_context(mock.patch.object(owner, name, value, create=True))

    def _wrap(
        self, owner: Any, name: str, hook: Callable[..., Any], everywhere: bool = False
    ) -> None:
        """Redirect the script's calls of `owner.name` to `hook(original, *args, **kwargs)`.

        If `everywhere` is true, every TVM module that exports the function is patched.
        """
        original = getattr(owner, name)

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if self._is_in_tvm else hook(original, *args, **kwargs)

        modules = (module for key, module in list(sys.modules.items()) if key.startswith("tvm"))
        owners = [m for m in modules if vars(m).get(name) is original] if everywhere else [owner]
        for patched_owner in owners:
            self._patch(patched_owner, name, dispatch)

    def _install_pass_hooks(self) -> None:
        packages = {"": [relax.transform], "tirx.": [tirx.transform, s_tir.transform]}
        for prefix, modules in packages.items():
            for module in modules:
                for name, factory in list(vars(module).items()):
                    is_pass = inspect.isclass(factory) and issubclass(factory, ir.transform.Pass)
                    is_factory = inspect.isfunction(factory) or (
                        is_pass and not name.endswith("Pass")
                    )
                    if name[0].isupper() and is_factory and name != "Sequential":
                        self._wrap(
                            module, name, functools.partial(self._on_create_pass, prefix + name)
                        )
        self._wrap(relax, "get_pipeline", self._on_get_pipeline, everywhere=True)
        self._wrap(relax, "get_default_pipeline", self._on_get_pipeline, everywhere=True)
        self._wrap(ir.transform.Sequential, "__init__", self._on_create_sequential)
        self._wrap(ir.transform.Pass, "__call__", self._on_apply_pass)

    def _install_compile_hooks(self) -> None:
        tirx_build = find_required("tirx"), "compile" if HAS_SEPARATE_CORE else "build"
        for owner, name in ((tvm, "compile"), (relax, "build"), tirx_build):
            self._wrap(owner, name, self._on_compile, everywhere=True)
        self._wrap(relax, "VirtualMachine", lambda _, built, *__, **___: built)

    def replace_test_environment(self) -> None:
        """Let the script's tests run without pytest's runner, and without a GPU."""
        for testing in filter(None, map(sys.modules.get, ["tvm.testing", "tvm_tirx.testing"])):
            self._patch(testing, "main", lambda *_, **__: None)
            self._patch(testing, "parameter", lambda *values, **_: values[0])
            self._patch(testing, "device_enabled", lambda _: True)
        if pytest := sys.modules.get("pytest"):
            self._patch(pytest, "main", lambda *_, **__: 0)
        devices = "cuda", "gpu", "device", "device_from_target"
        for package, name in itertools.product({tvm, CORE_PACKAGE}, devices):
            self._patch(package, name, lambda *_, **__: core.get_cpu())

    def _register_pass(self, tvm_pass: Any, steps: Callable[[], list[AppliedPass]]) -> Any:
        if isinstance(tvm_pass, ir.transform.Pass):
            self._steps[tvm_pass.__chandle__()] = tvm_pass, steps
        return tvm_pass

    def _get_steps(self, tvm_pass: Any) -> list[AppliedPass]:
        key = tvm_pass.__chandle__() if isinstance(tvm_pass, ir.transform.Pass) else 0
        return self._steps[key][1]() if key in self._steps else [AppliedPass(None, tvm_pass)]

    def _on_create_pass(self, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        tvm_pass = original(*args, **kwargs)
        kwargs.pop("target", None)  # a case supplies the target to its passes
        step = AppliedPass(format_pass_call(name, args, kwargs), tvm_pass)
        return self._register_pass(tvm_pass, lambda: [step])

    def _on_get_pipeline(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        name = next(iter(args), kwargs.get("name", "zero"))
        if original.__name__ != "get_default_pipeline" and name not in _DEFAULT_PIPELINES:
            return self._on_create_pass("get_pipeline", original, *args, **kwargs)
        step = AppliedPass(None, original(*args, **kwargs), is_default_pipeline=True)
        return self._register_pass(step.transform, lambda: [step])

    def _on_create_sequential(
        self, original: Any, sequence: Any, passes: Any = (), *args: Any, **kwargs: Any
    ) -> None:
        original(sequence, passes, *args, **kwargs)

        def list_steps() -> list[AppliedPass]:
            context = core.PassContext.current()
            return [
                step
                for member in passes
                if member.info.name not in context.disabled_pass
                if member.info.opt_level <= context.opt_level
                or member.info.name in context.required_pass
                for step in self._get_steps(member)
            ]

        self._register_pass(sequence, list_steps)

    def _call_tvm(self, state: ModuleState, call: Callable[[], Any]) -> Any:
        """Run `call`, after reporting `state.event` so that the harness can attribute a crash."""
        try:
            if state.event in self._fatal:
                raise RuntimeError(
                    f"the call at line {state.event[0]} crashed or hung a previous run"
                )
            report_progress(state.event)
            self._is_in_tvm = True
            return call()
        except Exception:
            self.failure_count += 1
            raise
        finally:
            self._is_in_tvm = False
            report_progress(None)

    def _on_apply_pass(self, original: Any, tvm_pass: Any, module: Any) -> Any:
        state = self._tracker.apply_passes(module, self._get_steps(tvm_pass))
        result = module.clone()
        with contextlib.suppress(Exception):  # checking the imported case reports this error
            result = self._call_tvm(state, lambda: original(tvm_pass, module)).clone()
        state.result = result
        if _get_signature(result) != _get_signature(module):
            # The pass changed the signature, so the outputs of `state.root` are no longer a valid
            # reference. Track `result` as a new root module.
            state.has_successor = True
            state = self._tracker.add_state(
                ModuleState(self._tracker.create_event(), result, result, target=state.target)
            )
        self._tracker.register_module(result, state)
        return result

    def _on_compile(self, original: Any, *args: Any, **kwargs: Any) -> ExecutableStub:
        options = inspect.signature(original).bind_partial(*args, **kwargs).arguments
        pipeline, steps = options.get("relax_pipeline"), []
        if pipeline not in _DEFAULT_PIPELINES:
            is_named = isinstance(pipeline, str)
            tvm_pass = (
                self._on_get_pipeline(relax.pipeline.get_pipeline, pipeline)
                if is_named
                else pipeline
            )
            steps = self._get_steps(tvm_pass)
        custom_options = [
            name
            for name in ("tir_pipeline", "pipeline", "exec_mode")
            if options.get(name) not in (None, "default", "bytecode")
        ]
        state = self._tracker.apply_passes(
            options["mod"],
            steps,
            target=options.get("target"),
            is_compiled=True,
            unsupported_reason=f"a custom {custom_options[0]}" if custom_options else None,
        )
        return ExecutableStub(state, self._tracker.states, self._log)

    def _on_frontend(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = inspect.signature(original).parameters
        options = dict(zip(list(parameters)[1:], args, strict=False)) | kwargs
        options = {
            k: v for k, v in options.items() if k in parameters and v != parameters[k].default
        }
        state = ModuleState(self._tracker.create_event(), None, model=model, frontend=options)
        if hasattr(model, "example_inputs"):  # the frontend replaces these with fake tensors
            state.examples = copy.deepcopy(model.example_inputs)
        return self._run_frontend(state, lambda: original(model, *args, **kwargs))

    def _on_converter(self, function: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        conversion = Conversion(
            function, dict(zip(CONVERTERS[function].parameters, args, strict=False)) | kwargs
        )
        state = ModuleState(
            self._tracker.create_event(is_conversion=True), None, conversion=conversion
        )
        return self._run_frontend(state, lambda: original(*args, **kwargs))

    def _run_frontend(self, state: ModuleState, convert: Callable[[], Any]) -> Any:
        try:
            module = self._call_tvm(state, convert)
        except Exception as error:
            self._tracker.add_state(replace(state, error=error))
            raise
        self._tracker.register_module(
            module, self._tracker.add_state(replace(state, root=module.clone()))
        )
        return module

    def _on_detach_params(self, original: Any, module: Any) -> Any:
        detached, parameters = original(module)
        if state := self._tracker.find_state(module):
            self._tracker.register_module(detached, state)
        return detached, parameters

    def _on_create_schedule(self, original: Any, schedule: Any, *args: Any, **kwargs: Any) -> None:
        original(schedule, *args, **kwargs)
        self.schedules.append((self._tracker.create_event(), schedule))

    def _on_copy_schedule(self, original: Any, schedule: Any) -> Any:
        self.schedules.append((self._tracker.create_event(), original(schedule)))
        return self.schedules[-1][1]

    def _on_session_run(
        self,
        original: Any,
        session: Any,
        output_names: Any,
        input_feed: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self.feeds.append(dict(input_feed))
        return original(session, output_names, input_feed, *args, **kwargs)
