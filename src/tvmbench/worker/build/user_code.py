"""Load and call the Python functions that a case refers to."""

import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any

from tvmbench.ipc.server import convert_to_failure
from tvmbench.model.errors import InvalidCase
from tvmbench.model.failures import WorkerFailure


@functools.cache
def _import_file(file: str) -> types.ModuleType:
    """Execute `file` as a module with its directory as working directory, writing no bytecode."""
    from tvmbench.tvm_api.aliases import install_aliases

    install_aliases()
    path = Path(file)
    os.chdir(path.parent)
    sys.path.append(str(path.parent))  # last, so that it can't shadow TVM
    sys.dont_write_bytecode = True
    # TVMScript finds a class's source through its module.
    module = types.ModuleType(f"tvmbench_case_{len(sys.modules)}")
    sys.modules[module.__name__] = module
    module.__file__ = file
    exec(compile(path.read_bytes(), file, "exec"), vars(module))
    return module


def load_function(function: str) -> Any:
    """Return the object that `function`, of the form `FILE:NAME`, refers to."""
    file, _, name = function.rpartition(":")
    return getattr(_import_file(file), name)


def call_with_accepted_keywords(function: Callable[..., Any], keywords: Mapping[str, Any]) -> Any:
    """Call `function` with the subset of `keywords` that its signature accepts."""
    parameters = inspect.signature(function).parameters
    accepts_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(**{k: v for k, v in keywords.items() if accepts_any or k in parameters})


@contextlib.contextmanager
def attribute_errors_to_case(function: str) -> Generator[None]:
    """Report an exception from the user's `function` as a `WorkerFailure` that is not TVM's fault.

    The function may have been written for another version of TVM's API.
    """
    try:
        yield
    except (WorkerFailure, InvalidCase):
        raise
    except (Exception, SystemExit) as error:
        failure = convert_to_failure(error, by_tvm=False)
        message = f"{Path(function).name} does not run here: {failure}"
        raise type(failure)(message, failure.evidence, by_tvm=False) from None
