"""Patches that slow one TVM runtime function or one pass, without changing machine code."""

import subprocess
import sys

_WAIT = """
import ctypes, time, tvm, tvm_ffi
def wait(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
"""


def make_slow_builtin_patch(name, seconds):
    """Return a patch that delays each call of `vm.builtin.<name>` by `seconds`."""
    return f"""{_WAIT}
original = tvm_ffi.get_global_func("vm.builtin.{name}")
tvm_ffi.register_global_func("vm.builtin.{name}", lambda *a: wait({seconds}) or original(*a), True)
"""


def make_slow_backend_patch(name, seconds):
    """Return a patch that delays the backend function `name`, which kernels call, by `seconds`."""
    return f"""{_WAIT}
function_type = ctypes.CFUNCTYPE(*[ctypes.c_size_t] * 6)
original = function_type(("{name}", tvm.base._LOADED_LIBS["tvm_runtime"]))
delayed = function_type(lambda *a: wait({seconds}) or original(*a))
tvm_ffi.LIB.TVMFFIEnvModRegisterContextSymbol(b"__{name}", delayed)
"""


def make_slow_pass_patch(name, extra):
    """Return a patch that delays the Relax pass `name` by `extra` seconds.

    `extra` is a Python expression, which can use `module` and the pass's run time, `seconds`.
    """
    return f"""{_WAIT}
original = tvm.relax.transform.{name}
def delayed(*arguments, **options):
    inner = original(*arguments, **options)
    def run(module, _):
        start_time = time.thread_time()
        result = inner(module)
        seconds = time.thread_time() - start_time
        wait({extra})
        return result
    return tvm.transform.module_pass(run, opt_level=0, name="{name}")
tvm.relax.transform.{name} = delayed
"""


def create_python_with_slow_expf(directory):
    """Create a Python wrapper in `directory` whose `expf` calls the float64 `exp` three times."""
    source, library, python = directory / "slow.c", directory / "slow.so", directory / "python"
    source.write_text(
        "double exp(double); float expf(float x) { exp(x); exp(x); return (float)exp(x); }"
    )
    compiler = "cc", "-shared", "-fPIC", "-fno-builtin"
    subprocess.run([*compiler, source, "-o", library, "-lm"], check=True)
    python.write_text(f'#!/bin/sh\nLD_PRELOAD={library} exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    return python
