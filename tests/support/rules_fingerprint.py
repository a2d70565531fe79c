"""Fingerprint the IR that the rules generate, and update `storage/rules_versions.json`.

Usage: python tests/support/rules_fingerprint.py [--keep-versions]
"""

import argparse
import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi

from tvmbench import tuned
from tvmbench.case.load import load_file
from tvmbench.model.tensor_files import PACKED_SUFFIX
from tvmbench.model.variant import select_variants
from tvmbench.reference.data import make_data
from tvmbench.storage.rules_version import PASS_LISTS, VERSIONS_FILE
from tvmbench.tvm_api.namespaces import tirx
from tvmbench.worker.build.relax_module import build_graph_module
from tvmbench.worker.build.variant_passes import make_case_passes, make_variant_pipeline

PROGRAMS = {
    case.id.partition("/")[2]: case for case in load_file(Path(__file__).with_suffix(".toml"))
}
_X86 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu"}
_ARM = {"kind": "llvm", "mtriple": "aarch64-linux-gnu"}
_CUDA_LIMITS = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 49152}
_TARGETS = {
    "cpu": [_X86 | {"mcpu": "haswell"}, _X86 | {"mcpu": "skylake-avx512"}],
    "cuda": [{"kind": "cuda", "arch": "sm_80", **_CUDA_LIMITS}],
}
_OTHER_ISAS = [
    *(_X86 | {"mcpu": cpu} for cpu in ("x86-64", "alderlake", "cascadelake")),
    *(_ARM | {"mcpu": cpu} for cpu in ("cortex-a72", "neoverse-n1")),
]


def _list_builds(group, program):
    """Return the (variant, target config) pairs with which `group` compiles `program`."""
    has_all_variants = "all_variants" in program.tags
    if group == PASS_LISTS:
        axes = {"target": list(_TARGETS), "schedule": ["stock", "dlight"], "threads": [0, 1]}
        variants = select_variants(**axes, fusion=["on", "off"]) if has_all_variants else []
        return [(variant, _TARGETS[variant.target][0]) for variant in variants]
    variants = select_variants(
        target=[group],
        schedule=["tuned"],
        fusion=["on", "off"] if has_all_variants else ["on"],
        threads=[0, 1, 64] if has_all_variants else [0, 1],
    )
    has_all_isas = group == "cpu" and "all_isas" in program.tags
    configs = _TARGETS[group] + (_OTHER_ISAS if has_all_isas else [])
    return [(v, config) for v in variants if program.only.matches(v) for config in configs]


def build_module(case):
    """Return the Relax module of `case`, with its seeded weights."""
    with tempfile.TemporaryDirectory() as directory:
        paths = {}
        for tensor in case.weights:
            suffix = PACKED_SUFFIX if tensor.packed else ".npy"
            paths[tensor.name] = str(Path(directory, tensor.name + suffix))
            np.save(paths[tensor.name], make_data(tensor))
        return build_graph_module(case, paths)


def hash_module(module):
    """Hash the structure of `module`, without the names of variables, buffers and blocks.

    Polynomial coefficients and transformed weights come from BLAS, whose last digits vary with the
    machine. Float literals are therefore rounded, and the contents of tensors are ignored.
    """

    def round_literal(literal):
        return tirx.FloatImm(literal.ty.dtype, float(f"{literal.value:.5g}"))

    rounded = tvm_ffi.structural_map(module, (tirx.FloatImm, round_literal))
    return tvm_ffi.structural_hash(rounded, skip_tensor_content=True)


def _compute_digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def iter_lowered(group, program):
    """Yield the lowered module and the tuning decisions of each build of `program` in `group`."""
    for variant, config in _list_builds(group, program):
        module, target = build_module(program), tvm.target.Target(config)
        # VMShapeLower emits its statements in an order that varies from run to run.
        context = tvm.transform.PassContext(disabled_pass=["VMShapeLower"])
        with target, context, tuned.tuning({}) as decisions:
            for step in make_case_passes(program, target):
                module = step(module)
            module = make_variant_pipeline(variant, target)(module)
        yield module, decisions


def compute_fingerprint(group, program):
    """Hash every build of `program` in `group`, or return None if there is no build."""
    builds = [
        [hash_module(module), decisions] for module, decisions in iter_lowered(group, program)
    ]
    return _compute_digest(builds) if builds else None


def compute_fingerprints(group):
    """Map the name of each program that `group` compiles to its fingerprint."""
    pairs = ((name, compute_fingerprint(group, program)) for name, program in PROGRAMS.items())
    return {name: fingerprint for name, fingerprint in pairs if fingerprint}


def update_entry(entry, programs, keep_version):
    """Return `entry` with the fingerprints `programs`, and a new version if a stored one differs.

    An added or removed program, or a different TVM, is not a change of the rules.
    """
    stored = entry["programs"]
    has_changed = any(stored[name] != programs[name] for name in stored.keys() & programs.keys())
    is_new_version = has_changed and entry["tvm"] == tvm.__version__ and not keep_version
    version = _compute_digest(programs) if is_new_version else entry["version"]
    return {"version": version, "tvm": tvm.__version__, "programs": programs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep-versions", action="store_true", help="the IR changed, but the machine code did not"
    )
    keep_versions = parser.parse_args().keep_versions
    entries = json.loads(VERSIONS_FILE.read_bytes())
    for group, entry in entries.items():
        entries[group] = update_entry(entry, compute_fingerprints(group), keep_versions)
        is_same = entries[group]["version"] == entry["version"]
        print(f"{group}: {'same version' if is_same else 'new version; its histories restart'}")
    VERSIONS_FILE.write_text(json.dumps(entries, indent=2) + "\n", newline="")


if __name__ == "__main__":
    main()
