"""The published versions of TVM, and the release timeline that is generated from them."""

import sys
import zipfile

import pytest
from support import history, make_case_toml, run_tvmbench
from support.asv_project import make_project, run_asv

from tvmbench.asv.timeline import write_timeline
from tvmbench.environments import package_index
from tvmbench.environments.installs import _install_with_compatible_ffi
from tvmbench.releases import RELEASES

KNOWN_VERSIONS = [release.version for release in RELEASES]
# The commit hashes of the known releases in results of format 1.
HASHES = [
    "16117088688d69e445dec0f6d46bae4bc60483d3",
    "ec095b863d7d3931f9fad8da458a3c3d9aa0521f",
    "f7774d39f8eced5eb3c10627bad7022821e8c638",
]


@pytest.fixture
def publish(tmp_path, monkeypatch, private_cache):
    """A function that adds an empty TVM wheel to a directory that is the only package index."""
    (directory := tmp_path / "wheels").mkdir()
    (tmp_path / "uv.toml").write_text(f"no-index = true\nfind-links = ['{directory}']")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))

    def add_wheel(version):
        with zipfile.ZipFile(directory / f"apache_tvm-{version}-py3-none-any.whl", "w") as wheel:
            metadata = f"Metadata-Version: 2.1\nName: apache-tvm\nVersion: {version}\n"
            wheel.writestr(f"apache_tvm-{version}.dist-info/METADATA", metadata)
        package_index._list_versions.cache_clear()

    yield add_wheel
    package_index._list_versions.cache_clear()


def test_versions_are_cached_for_unreachable_index(publish, tmp_path):
    for version in ("0.28.0", "0.28.0rc0", "0.28.0.post1", "0.29.dev3", "0.9.0"):
        publish(version)
    expected = [*KNOWN_VERSIONS, "0.28.0rc0", "0.28.0", "0.28.0.post1"]
    assert package_index.list_tvm_versions() == expected
    (tmp_path / "wheels").rename(tmp_path / "unreachable")
    package_index._list_versions.cache_clear()
    assert package_index.list_tvm_versions() == expected


def test_release_commit_hash_is_independent_of_other_releases(tmp_path):
    def generate_hashes(versions):
        write_timeline(tmp_path, versions)
        return {
            version: history.run_git(tmp_path, "rev-parse", f"v{version}") for version in versions
        }

    assert list(generate_hashes(KNOWN_VERSIONS).values()) == HASHES
    partial_hashes = generate_hashes([*KNOWN_VERSIONS, "0.28.0", "0.29.0rc1"])
    versions = [
        "0.25.0rc1",
        "0.25.0",
        "0.25.0.post1",
        "0.26.0rc0",
        "0.26.0",
        "0.27.0rc0",
        "0.27.0",
        "0.27.0.post1",
        "0.28.0rc0",
        "0.28.0",
        "0.28.1",
        "0.29.0rc0",
        "0.29.0rc1",
        "0.29.0",
    ]
    all_hashes = generate_hashes(versions)
    assert partial_hashes.items() <= all_hashes.items()
    order = history.run_git(tmp_path, "rev-list", "--all", "--date-order", "--reverse").split()
    assert order == list(all_hashes.values())
    assert history.run_git(tmp_path, "rev-parse", "HEAD") == all_hashes["0.29.0"]


@pytest.mark.long
def test_asv_measures_release_candidate_and_lists_tags_for_unknown_version(tmp_path):
    project = make_project(tmp_path, make_case_toml("exp(x)"))
    assert "kernels 1" in run_asv(project, "run", "v0.27.0rc1^!", "--bench", "it.track_kernels")
    assert "v0.27.0rc1" in run_asv(project, "run", "v0.27.0rc9^!", expected_status=1)


@pytest.mark.long
@pytest.mark.usefixtures("private_cache")
def test_install_falls_back_to_compatible_ffi():
    """Install 0.25.0 as version 0.27.1, whose default FFI is incompatible with 0.25.0."""
    environment = _install_with_compatible_ffi("next", ["apache-tvm==0.25.0"], "0.27.1", print)
    assert environment.python != sys.executable
    process = run_tvmbench(
        "check", "-k", "resnet18_head", "--threads", "1", "--tvm", environment.python
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "0.1.14" not in environment.python
