"""The properties of a CUDA target that the rewrites and rules depend on."""

from dataclasses import dataclass

from tvmbench.model.failures import RetiredFeature
from tvmbench.tvm_api.lookup import find_optional
from tvmbench.tvm_api.target_scope import get_current_target

WARP_SIZE = 32
# Tensor cores support integers since Turing (compute capability 7.5).
_MIN_TENSOR_CORE_CAPABILITY = 75


@dataclass(frozen=True)
class Gpu:
    capability: int
    max_threads: int
    shared_bytes: int
    threads: int = 0
    """The requested threads per block, or 0 to let the rules choose."""

    @classmethod
    def get_current(cls) -> "Gpu | None":
        target = get_current_target()
        if target is None or target.kind.name != "cuda":
            return None
        max_threads = target.attrs.get("max_threads_per_block") or target.attrs["max_num_threads"]
        shared = target.attrs.get("max_shared_memory_per_block") or 48 * 1024
        return cls(
            int("".join(filter(str.isdigit, target.attrs["arch"]))), int(max_threads), int(shared)
        )


def require_wmma() -> None:
    """Raise `RetiredFeature` if TVM no longer generates WMMA instructions for CUDA."""
    if not find_optional("tirx.tvm_mma_sync"):
        message = "this TVM has retired WMMA, which tuned's tensor core rewrites generate"
        raise RetiredFeature(message)


def has_tensor_cores() -> bool:
    """Return whether the current target has tensor cores with integer support."""
    return bool((gpu := Gpu.get_current()) and gpu.capability >= _MIN_TENSOR_CORE_CAPABILITY)
