"""A cache key changes exactly when an input of the cached value changes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm_ffi
from support.history import BUILD, UNCHANGED, make_history

from tvmbench.case.load import load_file
from tvmbench.environments.commits import Commits
from tvmbench.environments.source_builds import CommitUnavailable
from tvmbench.environments.tvm_worker import Worker
from tvmbench.model.messages import Environment


def test_journal_key_is_independent_of_hash_seed():
    code = "from tvmbench.case.load import load_cases; print(load_cases())"
    texts = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(texts) == 1


def test_build_hash_covers_ffi_package(tmp_path):
    ffi = shutil.copytree(Path(tvm_ffi.__file__).parent, tmp_path / "tvm_ffi")

    def get_build_hash():
        with Worker(Environment(sys.executable, (str(tmp_path),))) as worker:
            return worker.build_hash

    before = get_build_hash()
    with (ffi / "registry.py").open("a") as file:
        file.write("\npatched = True\n")
    assert get_build_hash() != before


def test_case_digest_covers_onnx_external_data(tmp_path, case_file):
    weight = onnx.numpy_helper.from_array(np.ones(512, "float32"), "w")
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [512]) for name in "xy")
    add = onnx.helper.make_node("Add", ["x", "w"], ["y"])
    model = onnx.helper.make_model(onnx.helper.make_graph([add], "it", [x], [y], [weight]))
    onnx.save(model, tmp_path / "it.onnx", save_as_external_data=True, location="weights.bin")
    (case,) = load_file(case_file("[it]\ninputs.x = 'float32[512]'\nmodel = 'it.onnx'"))
    before = case.compute_digest()
    (tmp_path / "weights.bin").write_bytes(np.zeros(512, "float32").tobytes())
    assert case.compute_digest() != before


@pytest.mark.usefixtures("private_cache")
def test_commit_is_rebuilt_after_script_change_or_empty_build(tmp_path):
    (commit,) = make_history(tmp_path / "tvm", [UNCHANGED])
    script, ready, messages = tmp_path / "my build", tmp_path / "ready", []
    commits = Commits(tmp_path / "tvm", build=f"sh '{script}' | tee -a {tmp_path}/log")
    script.write_text(f"echo building; if [ -e {ready} ]; then {BUILD}; fi")
    with pytest.raises(CommitUnavailable, match="left neither"):
        commits.resolve_spec(commit, messages.append)
    ready.touch()
    first = commits.resolve_spec(commit, messages.append)
    assert (commits.resolve_spec(commit, messages.append), len(messages)) == (first, 2)
    script.write_text(BUILD)
    assert commits.resolve_spec(commit, messages.append) != first
