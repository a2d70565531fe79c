"""Run a case in PyTorch on a GPU, timed like TVM: with CUDA events and a cold L2 cache."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from tvmbench.machine.gpu_timer import GpuTimer
from tvmbench.model.case import Case
from tvmbench.model.failures import Unsupported
from tvmbench.model.messages import GPU_WARM_UP_SECONDS
from tvmbench.reference.operators.table import Array
from tvmbench.worker.peers.graphs import PeerConfig
from tvmbench.worker.peers.torch_backend import iter_modules

_get_timer = functools.cache(GpuTimer)


def iter_configs(case: Case, data: Mapping[str, Array], threads: int) -> Iterator[PeerConfig]:
    if not torch.cuda.is_available():
        raise Unsupported("torch.cuda.is_available() is False in this build of PyTorch")
    if any(tensor.dtype.endswith("int8") for tensor in case.inputs):
        raise Unsupported("PyTorch has no int8 convolution or matmul on a GPU")
    # TensorFloat-32 keeps only 10 mantissa bits of each operand, which fails the value check.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    for suffix, module, inputs in iter_modules(case, data, "cuda"):
        call = functools.partial(module.forward, *inputs)
        _warm_up(call)
        yield PeerConfig(f"eager{suffix}", call, functools.partial(_fetch_outputs, call))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = call()
        replay = functools.partial(_replay, graph, results)
        yield PeerConfig(f"a CUDA graph{suffix}", replay, functools.partial(_fetch_outputs, replay))


def _replay(graph: Any, results: Any) -> Any:
    graph.replay()
    return results


def _fetch_outputs(call: Callable[[], Any]) -> list[Array]:
    return [output.cpu().numpy() for output in call()]


def _warm_up(call: Callable[[], object]) -> None:
    deadline = time.monotonic() + GPU_WARM_UP_SECONDS
    while time.monotonic() < deadline:
        call()
        torch.cuda.synchronize()


def measure_seconds_per_call(call: Callable[[], object]) -> float:
    return _get_timer().measure_median(call)
