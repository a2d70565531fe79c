"""Builds of commits, with a build command that patches the installed TVM."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import make_case_toml, run_tvmbench
from support.history import BUILD, UNCHANGED, make_history, run_git

from studies.altered import create_patched_tvm
from tvmbench.environments import source_builds
from tvmbench.environments.commits import Commits
from tvmbench.environments.installs import find_environment
from tvmbench.environments.repositories import get_revision
from tvmbench.environments.tvm_worker import Worker
from tvmbench.storage.cache import get_cache_directory

pytestmark = pytest.mark.usefixtures("private_cache")
FFI = Path(importlib.util.find_spec("tvm_ffi").origin).parent


def commit_files(repo, files):
    for name, text in files.items():
        (file := repo / name).parent.mkdir(parents=True, exist_ok=True)
        file.unlink() if text is None else file.write_text(text)
    run_git(repo, "add", "--all")
    run_git(repo, "commit", "-m", "Change")
    return run_git(repo, "rev-parse", "HEAD")


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """A TVM clone. Its builds are not verified, since that imports TVM once per build."""
    monkeypatch.setattr(source_builds, "verify_environment", lambda environment: environment)
    make_history(tmp_path / "tvm", [UNCHANGED])
    commit_files(tmp_path / "tvm", {".gitignore": "build/", "python/extra/old.py": "1"})
    return tmp_path / "tvm"


def test_build_is_incremental_and_skipped_for_python_or_docs_changes(repo):
    commits = Commits(repo, build=f"mkdir -p build/lib && echo >> build/lib/runs && {BUILD}")

    def build_commit(files):
        return Path(commits.resolve_spec(commit_files(repo, files), print))

    run_git(repo, "tag", "v0.27.dev0")
    first = build_commit({"src/a.cc": "1"})
    python = build_commit({"python/extra/old.py": None, "python/more/new.py": "2"})
    docs = build_commit({"docs/index.rst": "Text", "README.md": "Text"})
    native = build_commit({"src/a.cc": "2"})
    trees = first, python, docs, native
    assert [len((tree / "build/lib/runs").read_text()) for tree in trees] == [1, 1, 1, 2]
    assert (first / "python/extra/old.py").exists()
    assert not (python / "python/extra").exists()
    assert (docs / "python/more/new.py").read_text() == "2"
    with Worker(find_environment(str(docs))) as worker:
        assert worker.installation.version == "0.27.dev3"
        assert worker.installation.commit == run_git(repo, "rev-parse", "--short=9", "HEAD~")


def test_failed_incremental_build_is_retried_in_clean_checkout(repo):
    commits = Commits(repo, build=f"mkdir build && {BUILD}")
    for text in "12":
        tree = commits.resolve_spec(commit_files(repo, {"a.cc": text}), print)
        assert Path(tree, "python/tvm").is_dir()


def test_least_recently_used_build_is_evicted(repo, monkeypatch):
    monkeypatch.setenv("TVMBENCH_BUILDS_GIB", "0")
    hashes = [commit_files(repo, {"a.cc": text}) for text in "12345"]
    for commit in (*hashes[:4], hashes[0], hashes[4]):
        Commits(repo, build=BUILD).resolve_spec(commit, print)
    cached = {directory.name.split("-")[1] for directory in get_cache_directory().glob("build-*")}
    assert cached == {commit[:16] for commit in hashes if commit != hashes[1]}


def test_build_succeeds_after_clone_is_recreated(repo):
    commits = Commits(repo, build=BUILD)
    commits.resolve_spec(run_git(repo, "rev-parse", "HEAD"), print)
    shutil.rmtree(repo)
    make_history(repo, [UNCHANGED])
    tree = commits.resolve_spec(commit_files(repo, {"python/extra/new.py": "2"}), print)
    assert [file.name for file in Path(tree, "python/extra").iterdir()] == ["new.py"]


def test_build_fetches_blobs_of_partial_clone(repo, tmp_path):
    commit = commit_files(repo, {"patch.py": "# expected"})
    commit_files(repo, {"patch.py": "# later"})
    run_git(repo, "config", "uploadpack.allowFilter", "true")
    run_git(tmp_path, "clone", "--filter=blob:none", repo.as_uri(), "partial")
    tree = Commits(tmp_path / "partial", build=BUILD).resolve_spec(commit, print)
    assert Path(tree, "python/tvm/_patch.py").read_text() == "# expected"


@pytest.mark.parametrize(
    ("tag", "distance", "version"),
    [
        ("v0.27.dev0", 2, "0.27.dev2"),
        ("v0.26.0", 0, "0.26.0"),
        ("v0.26.0", 1, "0.26.1.dev1"),
        ("v0.28.0rc0", 1, "0.28.0rc1.dev1"),
    ],
)
def test_revision_version_is_derived_from_git_tag(repo, tag, distance, version):
    run_git(repo, "tag", tag, f"HEAD~{min(distance, 1)}")
    if distance == 2:
        commit_files(repo, {"a.cc": ""})
    assert get_revision(repo, "HEAD").version == version


def test_source_tree_uses_local_ffi_and_git_version(repo):
    run_git(repo, "tag", "v0.28.dev0", "HEAD~")
    shutil.copytree(FFI, create_patched_tvm(repo, "") / ".local/python/tvm_ffi")
    with Worker(find_environment(str(repo))) as worker:
        assert worker.installation.ffi_path == str(repo / ".local/python/tvm_ffi")
        assert worker.installation.version == "0.28.dev1"


@pytest.mark.long
def test_wheel_uses_ffi_wheel_in_same_directory(tmp_path):
    packages = "apache-tvm==0.26.0", "apache-tvm-ffi==0.1.13.post3"
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", tmp_path]
    subprocess.run([*download, *packages], check=True)
    with Worker(find_environment(str(next(tmp_path.glob("apache_tvm-*"))))) as worker:
        assert worker.installation.ffi == "0.1.13.post3"


def test_build_without_llvm_is_diagnosed(tmp_path, case_file):
    tvm = create_patched_tvm(
        tmp_path, "import tvm_ffi\ntvm_ffi.remove_global_func('target.build.llvm')"
    )
    process = run_tvmbench("check", case_file(make_case_toml("exp(x)")), "--tvm", tvm)
    assert (process.returncode, "was built without LLVM" in process.stderr) == (3, True)
