"""After 0.27, TVM's core and its JIT are separate packages, and the FFI is a nested submodule."""

import os
import zipfile
from pathlib import Path

import pytest
from support.history import BUILD, run_git

from tvmbench.environments import installs, package_index, source_builds
from tvmbench.environments.commits import Commits
from tvmbench.environments.installs import find_environment
from tvmbench.environments.source_trees import find_packages
from tvmbench.environments.tvm_worker import Worker
from tvmbench.ipc.scripts import isolate_variables
from tvmbench.model.errors import UsageError
from tvmbench.model.messages import Environment

pytestmark = pytest.mark.usefixtures("private_cache")
CORE = "3rdparty/tvm-tirx"
# A core package that owns the runtime library, as apache-tvm-tirx does.
CORE_FILES = {
    "python/tvm_tirx/__init__.py": "from . import base",
    "python/tvm_tirx/base.py": (
        "import tvm\n_LOADED_LIBS = {'tvm_runtime': tvm.base._LOADED_LIBS.pop('tvm_runtime')}"
    ),
    "python/tvm_tirx/runtime/device.py": "",
    "python/tvm_tirx/tirx/expr.py": "",
    "pyproject.toml": "[project]\ndependencies = ['apache-tvm-ffi-orcjit>=0.1.2']",
}
TREE_FILES = {
    ".gitmodules": f'[submodule "core"]\n\tpath = {CORE}\n',
    "build/lib/libtvm_runtime.so": "",
    **{f"{CORE}/{name}": text for name, text in CORE_FILES.items()},
}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def write_wheel(directory, package, version, *requirements):
    name = f"apache_{package}-{version}"
    metadata = [f"Name: apache_{package}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]
    directory.mkdir(exist_ok=True)
    with zipfile.ZipFile(file := directory / f"{name}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{package}/__init__.py", f"VERSION = {version!r}")
        wheel.writestr(
            f"{name}.dist-info/METADATA", "\n".join(["Metadata-Version: 2.1", *metadata])
        )
        wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{name}.dist-info/RECORD", "")
    return file


@pytest.fixture
def index(tmp_path, monkeypatch):
    """A directory that is the only package index."""
    for version in ("0.1.1", "0.1.2", "0.1.3"):
        write_wheel(tmp_path / "index", "tvm_ffi_orcjit", version)
    (tmp_path / "uv.toml").write_text(f"no-index = true\nfind-links = ['{tmp_path}/index']")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    return tmp_path / "index"


def read_version(directory, package):
    return (directory / package / "__init__.py").read_text().split("'")[1]


def make_tagged_repository(directory, tag):
    write_files(directory, {"tag": tag})
    for arguments in (["init"], ["add", "."], ["commit", "-m", tag], ["tag", tag]):
        run_git(directory, *arguments)


def test_tree_gets_core_jit_and_nested_ffi_but_not_stale_ffi(tmp_path, index):
    nested = {f"{CORE}/.gitmodules": '[submodule "ffi"]\n\tpath = 3rdparty/tvm-ffi\n'}
    tree = write_files(tmp_path / "tree", TREE_FILES | nested)
    for directory, version in ((tree, "0.1.14"), (tree / CORE, "0.1.16")):
        write_wheel(index, "tvm_ffi", version)
        make_tagged_repository(directory / "3rdparty/tvm-ffi", f"v{version}")
    packages = find_packages(tree, print)
    assert packages["tvm_tirx"] == tree / CORE / "python"
    assert read_version(packages["tvm_ffi"], "tvm_ffi") == "0.1.16"
    assert read_version(packages["tvm_ffi_orcjit"], "tvm_ffi_orcjit") == "0.1.2"

    (tree / ".gitmodules").unlink()  # the submodule directories are now stale
    assert find_packages(tree, print) == {}


def test_tree_without_core_libraries_gets_published_core(tmp_path, index):
    write_wheel(
        index, "tvm_tirx", "0.1.0a4", "apache-tvm-ffi>=0.1.15", "apache-tvm-ffi-orcjit==0.1.3"
    )
    write_wheel(index, "tvm_ffi", "0.1.15")
    project = "[project]\ndependencies = ['apache-tvm-tirx==0.1.0a4']"
    packages = find_packages(write_files(tmp_path / "tree", {"pyproject.toml": project}), print)
    assert {name: read_version(directory, name) for name, directory in packages.items()} == {
        "tvm_tirx": "0.1.0a4",
        "tvm_ffi": "0.1.15",
        "tvm_ffi_orcjit": "0.1.3",
    }


@pytest.mark.usefixtures("index")
def test_commit_build_keeps_core_and_hashes_cover_it(tmp_path, monkeypatch):
    monkeypatch.setattr(source_builds, "verify_environment", lambda environment: environment)
    patch = {"patch.py": "import tvm_tirx, tvm_ffi_orcjit"}
    make_tagged_repository(repo := write_files(tmp_path / "tvm", TREE_FILES | patch), "v0.28.dev0")
    source = Path(
        Commits(repo, build=BUILD).resolve_spec(run_git(repo, "rev-parse", "HEAD"), print)
    )
    environment = find_environment(str(source))
    assert environment.library_directory == str(source / "build/lib")
    with Worker(environment) as worker:
        assert any(file.endswith("libtvm_runtime.so") for file in worker.installation.libraries)

        def find_changed_hashes(file):
            before = worker.build_hash, worker.runtime_hash
            (source / ".local/python" / file).write_text("# edited")
            del worker.build_hash, worker.runtime_hash
            return worker.build_hash != before[0], worker.runtime_hash != before[1]

        assert find_changed_hashes("tvm_tirx/tirx/expr.py") == (True, False)
        assert find_changed_hashes("tvm_tirx/runtime/device.py") == (True, True)
        assert find_changed_hashes("tvm_ffi_orcjit/__init__.py") == (True, True)


def test_wheel_is_installed_with_core_wheel_beside_it(tmp_path, index, monkeypatch):
    monkeypatch.setattr(installs, "verify_environment", lambda environment: environment)
    monkeypatch.setattr(installs, "install", lambda directory, requirements, *_: requirements)
    wheels = [
        write_wheel(tmp_path / "dist", name, "0.1") for name in ("tvm", "tvm_tirx", "tvm_ffi")
    ]
    assert wheels[1].as_uri() not in find_environment(str(wheels[0])).python
    write_wheel(tmp_path / "dist", "tvm", "0.1", "apache-tvm-tirx")
    assert find_environment(str(wheels[0])).python[:3] == [wheel.as_uri() for wheel in wheels]
    write_wheel(tmp_path / "dist", "tvm_tirx", "0.2")
    with pytest.raises(UsageError, match="has 2 wheels of apache_tvm_tirx"):
        find_environment(str(wheels[0]))


def test_latest_includes_release_candidates(index, monkeypatch):
    write_wheel(index, "tvm", "0.28.0rc0")
    monkeypatch.setattr(package_index, "_list_versions", package_index._list_versions.__wrapped__)
    monkeypatch.setattr(installs, "_install_with_compatible_ffi", lambda name, *_: name)
    assert find_environment("latest") == "0.28.0rc0"


def test_no_variable_selects_a_tvm_library(tmp_path, monkeypatch):
    library_directory = write_files(tmp_path / "lib", {"libtvm_runtime.so": ""})
    for name in ("TVM_LIBRARY_PATH", "TVM_TIRX_LIBRARY_PATH", "TVM_TIRX_USE_RUNTIME_LIB"):
        monkeypatch.setenv(name, str(library_directory))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{library_directory}:{tmp_path}")
    monkeypatch.setenv("LD_PRELOAD", f"{library_directory}/libtvm_runtime.so libm.so.6")
    variables = isolate_variables(Environment("python"), os.environ)
    assert not [name for name in variables if name.startswith("TVM_")]
    assert (variables["LD_LIBRARY_PATH"], variables["LD_PRELOAD"]) == (str(tmp_path), "libm.so.6")
