"""Finds the files that a model or a Python script depends on, without loading or running it."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

# In protobuf's wire format: the key "location", and the length of the value that follows.
_LOCATION_ENTRY = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")
_QUOTED = re.compile(r"""(?=["']([^"'\n\0]{1,200})["'])""")
# A regex instead of `ast`, because the code may target a newer Python than the harness runs on.
_IMPORT = re.compile(r"(?:\bfrom\s+\.*([\w.]*)\s+)?\bimport\s+(\([^)]*\)|(?:.*\\\n)*.*)")


def hash_file(file: str | Path) -> str:
    content = Path(file).read_bytes()
    if Path(file).suffix == ".py":  # git may check it out with either line ending
        content = content.replace(b"\r\n", b"\n")
    return hashlib.sha256(content).hexdigest()


def list_external_data(model: str) -> list[Path]:
    """List the external data files of the ONNX file `model`, without importing `onnx`."""
    content, names = Path(model).read_bytes(), set()
    for entry in _LOCATION_ENTRY.finditer(content):
        length = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(entry[1]))
        names.add(content[entry.end() : entry.end() + length].decode(errors="replace"))
    files = (Path(model).parent / name for name in sorted(names))
    return [file for file in files if file.is_file()]


def _iter_import_paths(code: str) -> Iterator[str]:
    """Yield the relative paths to which the import statements in `code` could resolve."""
    for package, names in _IMPORT.findall(code):
        for name in ("", *re.findall(r"[\w.]+", names)):
            parts = [part for part in f"{package}.{name}".split(".") if part]
            for end in range(1, len(parts) + 1):
                module = "/".join(parts[:end])
                yield from (f"{module}.py", f"{module}/__init__.py")


def _find_direct_dependencies(code: str, directory: Path) -> set[Path]:
    dependencies = set()
    for name in {*_QUOTED.findall(code), *_iter_import_paths(code)}:
        path = Path(os.path.normpath(directory / name))
        # Unlike the Path methods, these return False for a name that is too long.
        if directory in path.parents and os.path.isfile(path):  # noqa: PTH113
            dependencies.add(path)
        elif directory in path.parents and os.path.isdir(path):  # noqa: PTH112
            dependencies.update(path.glob("*.json"))
    return dependencies


def find_dependencies(code: str, directory: Path) -> list[Path]:
    """Return the files under `directory` that `code` imports or names in a string, transitively.

    A string that names a subdirectory adds its JSON files, which may be a MetaSchedule database.
    """
    files = sorted(_find_direct_dependencies(code, directory))
    for file in files:
        if file.suffix == ".py":
            text = file.read_text(errors="replace")
            dependencies = _find_direct_dependencies(text, directory) | _find_direct_dependencies(
                text, file.parent
            )
            files += sorted(dependencies.difference(files))
    return files


def list_code_and_data(file: Path) -> list[Path]:
    """Return the Python `file` and its dependencies, excluding case files."""
    dependencies = find_dependencies(file.read_text(errors="replace"), file.parent)
    return [file, *(path for path in dependencies if path != file and path.suffix != ".toml")]
