"""`tuned` on other CPU targets. Code that the host can't run is only compiled and inspected."""

import contextlib
import itertools
import re

import pytest
import tvm
from support import ROOT
from support.rules_fingerprint import build_module

from tvmbench import tuned
from tvmbench.case.load import load_cases
from tvmbench.checking.case_run import CaseRun
from tvmbench.checking.oracle import Oracle
from tvmbench.model.messages import Settings
from tvmbench.model.variant import select_variants
from tvmbench.report.terminal import format_failure
from tvmbench.tuned.core.processor import Processor

ARM = {"mtriple": "aarch64-linux-gnu"}
# The target config, and patterns for its widest float multiply-add and its int8 instruction.
TARGETS = {
    "avx2": ({"mcpu": "haswell"}, r"vfmadd\w+.*ymm", "vpmaddwd"),
    "avx512": ({"mcpu": "skylake-avx512"}, r"vfmadd\w+.*zmm", "vpmaddwd"),
    "vnni": ({"mcpu": "cascadelake"}, r"vfmadd\w+.*zmm", "vpdpbusd"),
    "neon": ({**ARM, "mcpu": "cortex-a72"}, r"fmla\s+v\d+\.4s", r"ml[as]l?2?\s+v"),
    "dotprod": ({**ARM, "mcpu": "neoverse-n1"}, r"fmla\s+v\d+\.4s", "sdot"),
}
CASES = {case.id: case for case in load_cases([ROOT / "cases"])}


def compile_to_assembly(name, config):
    target = tvm.target.Target({"kind": "llvm", **config})
    pipeline = tuned.get_pipeline(target)
    executable = tvm.compile(build_module(CASES[name]), target, relax_pipeline=pipeline)
    return executable.mod.imports[0].inspect_source("asm")


@pytest.mark.parametrize("processor", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize(
    "name",
    [
        "softmax/softmax[bert_128]",
        "depthwise/nchw[c=144,hw=56,s=2,d=1]",
        "tensorize/vector[c=128,k=64,hw=16]",
        "winograd/nchw[c=64,hw=56]",
    ],
)
def test_float_kernels_use_widest_vectors(name, processor):
    config, pattern, _ = TARGETS[processor]
    assert re.search(pattern, compile_to_assembly(name, config))


@pytest.mark.parametrize("processor", TARGETS)
def test_int8_convolution_uses_dot_instruction(processor):
    config, _, pattern = TARGETS[processor]
    assert re.search(pattern, compile_to_assembly("layout/int8[c=128,k=128,hw=28,r=3,g=2]", config))


COMMON_CPUS = [{"mcpu": "haswell"}, {"mcpu": "skylake-avx512"}]
OTHER_CPUS = [
    {"mcpu": "x86-64"},
    {"mcpu": "nehalem"},
    {**ARM, "mcpu": "cortex-a72"},
    {"mtriple": "arm64-apple-darwin", "mcpu": "apple-m1"},
]
(TUNED,) = select_variants(fusion=["on"], schedule=["tuned"], threads=[1])


def generate_case_params():
    """Yield (case id, CPU configs) pairs that cover every bundled case on every CPU.

    The default run checks the smallest case of each table for AVX2 and AVX-512. Unless that case
    has a real network's shape, it also checks one of `OTHER_CPUS`, in rotation.
    """
    cases = [c for c in CASES.values() if c.only.matches(TUNED) and "defect" not in c.tags]
    cases.sort(key=lambda case: sum(tensor.size for tensor in (*case.inputs, *case.weights)))
    seen_tables, other_cpus = set(), itertools.cycle(OTHER_CPUS)
    for case in cases:
        configs = []
        if (table := case.id.partition("[")[0]) not in seen_tables and "large" not in case.tags:
            seen_tables.add(table)
            configs = COMMON_CPUS if "real" in case.tags else [*COMMON_CPUS, next(other_cpus)]
            yield pytest.param(case.id, configs, id=case.id)
        remaining = [config for config in COMMON_CPUS + OTHER_CPUS if config not in configs]
        yield pytest.param(case.id, remaining, id=f"{case.id}-rest", marks=pytest.mark.long)


@pytest.mark.parametrize(("name", "configs"), list(generate_case_params()))
def test_bundled_case_passes_on_other_cpus(worker, name, configs):
    """Only `tuned` depends on the CPU. `tox -e processors` checks the other variants too."""
    with contextlib.closing(Oracle(CASES[name], worker)) as oracle:
        for target in configs:
            with CaseRun(worker, CASES[name], oracle, Settings({"kind": "llvm", **target})) as run:
                result = run.check(TUNED)
            expected = ("unverified", ("values",)) if result.unchecked else ("pass", ())
            assert (result.status, result.unverified) == expected, (
                f"{target}: {format_failure(result, None)}"
            )
            assert result.metrics["code_size"] > 0


@pytest.mark.parametrize(
    ("target", "bits", "registers"),
    [("avx2", 256, 16), ("avx512", 512, 32), ("neon", 128, 32)],
)
def test_processor_reads_vector_width_and_registers_from_target(target, bits, registers):
    processor = Processor.from_target(tvm.target.Target({"kind": "llvm", **TARGETS[target][0]}))
    assert (processor.vector_bits, processor.registers) == (bits, registers)
