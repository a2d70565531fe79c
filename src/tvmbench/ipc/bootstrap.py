"""The script that starts a fork server in the interpreter of the TVM under test.

It makes the tvmbench package importable without adding its parent directory to `sys.path`, where
another TVM could shadow the one under test.

Usage: bootstrap.py SOCKET_FD SCRATCH_DIRECTORY LIBRARY SERVED_MODULE [IMPORT_DIRECTORY ...]
"""

import gc
import importlib
import importlib.util
import os
import shutil
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    library, served = sys.argv[3:5]
    sys.path[:1] = sys.argv[5:]
    spec = importlib.util.spec_from_file_location(
        "tvmbench", Path(__file__).parents[1] / "__init__.py"
    )
    assert spec
    sys.modules["tvmbench"] = importlib.util.module_from_spec(spec)

    # Imported objects are never garbage, and scanning them causes copy-on-write in every child.
    gc.disable()
    # TVM imports PyTorch if it can, which triples the import time and slows each fork.
    if library == "tvm":
        sys.modules["torch"] = None  # type: ignore[assignment]
    for name in (library, served):
        try:
            root = importlib.import_module(name)
        except Exception as error:
            failure = importlib.import_module("tvmbench.model.failures").WorkerFailure
            connection.recv()
            connection.send(failure(f"{type(error).__name__}: {error}", (), name == library))
            return
    if library == "tvm":
        del sys.modules["torch"]  # a user's pipeline may need it
    server = importlib.import_module("tvmbench.ipc.server")
    gc.freeze()
    gc.enable()
    server.serve(connection, root.ROOT)
    # The harness has exited or was killed, so remove the scratch files and kill all descendants.
    shutil.rmtree(sys.argv[2], ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
