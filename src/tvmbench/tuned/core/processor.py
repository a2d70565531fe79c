"""The properties of a CPU target that the rewrites and rules depend on."""

from dataclasses import dataclass
from typing import Any

from tvmbench.tvm_api import core
from tvmbench.tvm_api.namespaces import llvm
from tvmbench.tvm_api.target_scope import get_current_target

L2_CACHE_BYTES = 2**19
"""A conservative estimate of the usable size of an L2 cache."""
FLOAT_BYTES = 4


@dataclass(frozen=True)
class Processor:
    """A CPU target's vector width, number of vector registers and LLVM features."""

    vector_bits: int
    registers: int
    features: frozenset[str]

    @classmethod
    def from_target(cls, target: Any) -> "Processor":
        triple = str(target.attrs.get("mtriple") or llvm.get_system_triple())
        features = frozenset(map(str, llvm.get_cpu_features(target)))
        if not triple.startswith("x86"):
            return cls(int(llvm.get_vector_width(target)), 32, features)
        # `get_vector_width` returns 512 for every x86-64 CPU.
        bits = 512 if "avx512f" in features else 256 if "avx" in features else 128
        return cls(bits, 32 if bits == 512 else 16, features)

    @classmethod
    def get_current(cls) -> "Processor":
        """Describe the current target, or the host CPU if there is none."""
        host_config = {"kind": "llvm", "mcpu": core.get_system_cpu()}
        return cls.from_target(get_current_target() or core.Target(host_config))

    @property
    def lanes(self) -> int:
        """The number of float32 values in a vector register."""
        return self.vector_bits // 32
