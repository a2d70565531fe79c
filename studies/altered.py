"""Create a patched copy of the installed TVM, without building anything.

`python -m studies.altered PATCH [--own-runtime]` can be used as a commit's build command.
"""

import importlib.util
import sys
from pathlib import Path


def create_patched_tvm(directory: Path, patch: str) -> Path:
    """Link the installed TVM into `directory` as a source build that runs `patch` on import."""
    spec = importlib.util.find_spec("tvm")
    assert spec
    installed = Path(str(spec.origin)).parent
    package = directory / "python/tvm"
    package.mkdir(parents=True)
    for entry in installed.iterdir():
        if entry.name not in ("__init__.py", "__pycache__"):
            (package / entry.name).symlink_to(entry)
    (package / "_patch.py").write_text(patch)
    original = (installed / "__init__.py").read_text()
    (package / "__init__.py").write_text(original + "\nfrom . import _patch\n")
    return directory


def make_runtime_distinct(directory: Path, text: str) -> None:
    """Add a file containing `text` to the runtime in `directory`, to change the runtime's hash."""
    runtime = directory / "python/tvm/runtime"
    entries = list(runtime.resolve().iterdir())
    runtime.unlink()
    runtime.mkdir()
    for entry in entries:
        (runtime / entry.name).symlink_to(entry)
    (runtime / "_unused.py").write_text(text)


if __name__ == "__main__":
    patch = Path(sys.argv[1]).read_text()
    create_patched_tvm(Path(), patch)
    if "--own-runtime" in sys.argv:
        make_runtime_distinct(Path(), patch)
