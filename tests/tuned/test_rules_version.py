"""The stored versions of the rules must match the IR that the rules generate."""

import json
from itertools import islice

import pytest
import tvm
from support import make_case_toml, rules_fingerprint
from support.rules_fingerprint import PROGRAMS, compute_fingerprint, hash_module, update_entry
from tvm import te

from tvmbench import tuned
from tvmbench.case.load import load_file
from tvmbench.model.messages import Settings
from tvmbench.model.variant import Target
from tvmbench.storage import tuning_records
from tvmbench.storage.cache import get_cache_directory
from tvmbench.storage.rules_version import PASS_LISTS, VERSIONS_FILE, get_pass_lists_version

STORED = json.loads(VERSIONS_FILE.read_bytes())
INSTRUCTIONS = """The generated IR differs from rules_versions.json. If that is intended, run
    python tests/support/rules_fingerprint.py
and commit the file. See 'Changing the rules' in docs/contributing.md."""


@pytest.mark.parametrize("group", [PASS_LISTS, *Target])
def test_generated_ir_matches_stored_fingerprints(group):
    assert rules_fingerprint.compute_fingerprints(group) == STORED[group]["programs"], INSTRUCTIONS


def test_pass_lists_version_is_read_from_versions_file():
    assert get_pass_lists_version() == STORED[PASS_LISTS]["version"]


def test_programs_reach_every_rewrite_and_rule():
    rewrites, rules = set(), set()
    for program in PROGRAMS.values():
        for target in Target:
            for module, _ in islice(rules_fingerprint.iter_lowered(target, program), 1):
                rewrites.update(tuned.rewrites_of(module))
                rules.update((target, tuned.rule_of(f)) for f in module.functions.values())
    expected_rewrites = """
        pointwise winograd hwoi32o16i hwoi8o32i nchwc nchw4c packed_weights row_windows gradient
        panels dot_products vector_exp vector_activations layer_norm merge_reshapes reshape_view
        extern_gemv
    """
    expected_rules = {
        "cpu": "micro_kernel unscheduled tile_transform register_tile row_by_row block_by_block",
        "cuda": """tensor_cores tile_transform depthwise_nchw depthwise_nhwc product row_by_row
            thread_per_element""",
    }
    assert rewrites == set(expected_rewrites.split())
    assert {(target, rule) for target, rule in rules if rule} == {
        (target, rule) for target, names in expected_rules.items() for rule in names.split()
    }


@pytest.mark.parametrize(
    ("attribute", "value", "program", "expected_groups"),
    [
        ("tvm_api.pass_lists._FUSION_PASSES", (), "pointwise", {PASS_LISTS, "cpu", "cuda"}),
        ("tuned.rules.cpu.tile_size._MIN_ACCUMULATORS", 24, "pointwise", {"cpu"}),
        ("tuned.rules.cuda.cuda_transforms._THREADS", 32, "winograd[c=16,hw=6]", {"cuda"}),
    ],
)
def test_rule_change_alters_only_dependent_fingerprints(
    monkeypatch, attribute, value, program, expected_groups
):
    monkeypatch.setattr(f"tvmbench.{attribute}", value)
    changed_groups = {
        group
        for group, entry in STORED.items()
        if compute_fingerprint(group, PROGRAMS[program]) != entry["programs"].get(program)
    }
    assert changed_groups == expected_groups


def test_module_hash_ignores_names_and_blas_rounding():
    def hash_scaling(compute_element, name):
        x = te.placeholder((8,), name=f"{name}_input")
        y = te.compute((8,), compute_element(x), name)
        return hash_module(tvm.IRModule({"main": te.create_prim_func([x, y])}))

    expected = hash_scaling(lambda x: lambda i: x[i] * 0.3, "y")
    assert hash_scaling(lambda x: lambda row: x[row] * 0.3000001, "scaled") == expected
    assert hash_scaling(lambda x: lambda i: x[i] * 0.31, "y") != expected


@pytest.mark.parametrize(
    ("programs", "tvm_version", "keep_version", "is_new_version"),
    [
        ({"a": "1", "added": "3"}, tvm.__version__, False, False),
        ({"a": "changed", "b": "2"}, tvm.__version__, False, True),
        ({"a": "changed", "b": "2"}, tvm.__version__, True, False),
        ({"a": "changed", "b": "2"}, "0.1", False, False),
    ],
)
def test_update_starts_new_version_only_for_rule_changes(
    programs, tvm_version, keep_version, is_new_version
):
    entry = {"version": "old", "tvm": tvm_version, "programs": {"a": "1", "b": "2"}}
    updated = update_entry(entry, programs, keep_version)
    assert (updated["version"] != "old") == is_new_version
    assert (updated["tvm"], updated["programs"]) == (tvm.__version__, programs)


# Earlier releases wrote these files for the machine and the case of the tests below.
RECORDS = '{\n "9d62d3c3d8f462f7": {\n  "softmax [8, 64]: rows": "2"\n }\n}\n'
FORMAT_1_FILES = {"cpu": "tuning-21346026b69fe333.json", "cuda": "tuning-ec6f44f3b3387cce.json"}
FORMAT_2_FILES = {"cpu": "tuning-929a0970d8f067c8.json", "cuda": "tuning-b38229bac8450578.json"}
FORMAT_2_VERSIONS = {"cpu": "28fa51e6d355ac78", "cuda": "6fa39a6a54e784be"}


@pytest.fixture
def get_records_path(monkeypatch, private_cache):
    """A function that returns the records' path for a target and a version of the rules."""
    machine = {"cpu": "Test CPU", "arch": "x86_64", "cores": 4}
    monkeypatch.setattr(tuning_records, "describe_machine", lambda: machine)

    def get_path(target, version=None):
        versions = {target: version} if version else FORMAT_2_VERSIONS
        monkeypatch.setattr(tuning_records, "get_rules_version", versions.get)
        gpu = "Test GPU" if target == "cuda" else None
        return tuning_records.get_records_path(Settings(), Target(target), gpu)

    return get_path


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("files", [FORMAT_1_FILES, FORMAT_2_FILES], ids=["format_1", "format_2"])
def test_stored_records_load_only_for_their_rules_version(get_records_path, files, target):
    (get_cache_directory() / files[target]).write_text(RECORDS)
    assert not get_records_path(target, "a later version").exists()
    path = get_records_path(target)
    assert path.name == FORMAT_2_FILES[target]
    assert tuning_records.load_records(path) == json.loads(RECORDS)
    assert not get_records_path(target, "a later version").exists()


def test_migration_does_not_overwrite_newer_records(get_records_path):
    (get_cache_directory() / FORMAT_1_FILES["cpu"]).write_text(RECORDS)
    tuning_records.save_records(get_records_path("cpu"), "9d62d3c3d8f462f7", {})
    assert tuning_records.load_records(get_records_path("cpu")) == {"9d62d3c3d8f462f7": {}}


def test_format_1_records_load_from_read_only_cache(get_records_path, monkeypatch):
    monkeypatch.setattr(tuning_records, "write_entry", lambda file, text: None)
    (get_cache_directory() / FORMAT_1_FILES["cpu"]).write_text(RECORDS)
    assert tuning_records.load_records(get_records_path("cpu")) == json.loads(RECORDS)


def test_stored_record_selects_its_option(case_file):
    (case,) = load_file(case_file(make_case_toml("nn.softmax(x)", "8, 64")))
    hashes = set()
    for choices in ({}, json.loads(RECORDS)[case.compute_digest()]):
        with tuned.tuning(choices):
            hashes.add(hash_module(tuned.VectorSoftmax()(rules_fingerprint.build_module(case))))
    assert len(hashes) == 2
