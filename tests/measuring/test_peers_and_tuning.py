import json
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, make_case_toml, run_tvmbench

from tvmbench.case.load import load_file
from tvmbench.reference.case_data import make_case_data
from tvmbench.reference.evaluate import make_graph_reference
from tvmbench.storage import result_files, tuning_records

TUNED = "--fusion", "on", "--schedule", "tuned", "--threads", "1"


def run_with_peers(tmp_path, *arguments):
    files = "--json", tmp_path / "run.json", "--html", tmp_path / "run.html"
    process = run_tvmbench("run", "--peers", *TUNED, *files, *arguments)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout, {
        times.case: times for times in result_files.load_run(files[1]).peer_times
    }


@pytest.mark.long
def test_peers_compute_correct_values_for_all_case_kinds(tmp_path):
    selection = "odd[nhwc] or odd_chain or masked or layout/chain or int8_channels or head"
    text, peer_times = run_with_peers(tmp_path, "-k", selection)
    assert [
        (name, p.reason) for name, r in peer_times.items() for p in r.peers if not p.samples
    ] == []
    for times in peer_times.values():
        assert {len(peer.samples) for peer in times.peers} == {len(times.samples)}
    assert peer_times["pool_reshape/resnet18_head"].roofline.bytes_moved == 4 * 512 * (49 + 1)
    assert peer_times["layout/chain"].roofline.operations > 0
    assert "the faster peer" in text
    assert "with ONNX Runtime and PyTorch" in (tmp_path / "run.html").read_text()


@pytest.mark.long
def test_torch_configs_include_torch_compile(case_file):
    from tvmbench.worker.peers import torch_backend  # a slow import

    (case,) = load_file(case_file(make_case_toml("nn.relu(add(x, x))")))
    data = make_case_data(case)
    configs = {config.name: config for config in torch_backend.iter_configs(case, data, 1)}
    np.testing.assert_array_equal(
        configs["torch.compile"].compute_outputs()[0], np.maximum(2 * data["x"], 0)
    )


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("wrapped", ["{}", "abs({})"])
def test_integer_peer_configs_are_correct_with_asymmetric_padding(case_file, dtype, wrapped):

    graph = wrapped.format('nn.conv2d(x, w, 2, [0, 0, 1, 1], out_dtype="int32")')
    weights = "weights.w = { type = 'int8[8, 8, 3, 3]', range = [-9, 9] }"  # so none saturates
    (case,) = load_file(case_file(make_case_toml(graph, "1, 8, 6, 6", weights, dtype)))
    data = make_case_data(case)
    (expected,) = make_graph_reference(case, data)(None)
    from tvmbench.worker.peers import onnxruntime_backend, torch_backend

    for library in (onnxruntime_backend, torch_backend):
        for config in library.iter_configs(case, data, 1):
            if "compile" not in config.name:
                np.testing.assert_array_equal(config.compute_outputs()[0], expected, config.name)


@pytest.mark.long
def test_unsupported_or_incorrect_peer_is_not_timed(tmp_path, case_file):
    # PyTorch's quantised convolution gives float32, which can't hold these sums.
    huge = """
    [huge]
    inputs.x = { type = "int8[1, 2048, 3, 3]", range = [100, 127] }
    weights.w = { type = "int8[16, 2048, 3, 3]", range = [100, 127] }
    graph = 'nn.conv2d(x, w, out_dtype="int32")'
    """
    text, peer_times = run_with_peers(tmp_path, case_file(make_case_toml("argmax(x, 1)") + huge))
    assert peer_times["mine/it"].speedup is None
    assert "mine/it: no time for ONNX Runtime: tvmbench can't translate argmax" in text
    assert "its values are wrong" in peer_times["mine/huge"].peers[1].reason


@pytest.mark.usefixtures("private_cache")
@pytest.mark.long
def test_tuning_records_apply_only_with_tuning_option(tmp_path):
    selection = ROOT / "cases", "-k", "winograd/odd[nhwc]"
    assert run_tvmbench("check", *selection, "--tuning").returncode == 2
    process = run_tvmbench("tune", *selection, "--threads", "1")
    assert process.returncode == 0, process.stdout + process.stderr
    assert int(process.stdout.split(": ")[1].split()[0]) >= 3

    # The fastest options depend on the machine, so the test writes a record itself.
    file = Path(process.stdout.split("records: ")[1].splitlines()[0])
    (digest,) = json.loads(file.read_text())
    tuning_records.save_records(
        file, digest, {"winograd [2, 5, 9, 11] to [2, 7, 10, 10]: tile": "2"}
    )
    runs = []
    for name, options in (("plain", ()), ("tuned", ("--tuning",))):
        runs.append(tmp_path / f"{name}.json")
        assert (
            run_tvmbench("check", *selection, *TUNED, *options, "--json", runs[-1]).returncode == 0
        )
    hashes = {json.loads(run.read_text())["results"][0]["metrics"]["code_hash"] for run in runs}
    assert len(hashes) == 2
    process = run_tvmbench("compare", *runs)
    assert (process.returncode, "tuned differently" in process.stdout) == (0, True)
    process = run_tvmbench("compare", *runs, "--fail-on", "code_hash")
    assert process.returncode == 3, "the tuning records may have caused the difference"
