"""The root object of the fork server that imports the peer libraries, ONNX Runtime and PyTorch."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tvmbench.ipc.protocols import ServesPeers
from tvmbench.machine.clock import measure_seconds_per_call, pin_threads
from tvmbench.model.case import Case
from tvmbench.model.failures import Unsupported
from tvmbench.model.tensor_files import load_array, save_array
from tvmbench.model.variant import Target, Variant
from tvmbench.worker.peers import onnxruntime_backend, torch_backend, torch_cuda_backend
from tvmbench.worker.peers.graphs import PeerConfig

_LIBRARIES = {"onnxruntime": onnxruntime_backend, "torch": torch_backend}
_TRIAL_COUNT = 3


class PeerRunner:
    """Runs a case in a peer library, in `config_name` or else in the fastest configuration."""

    def __init__(
        self,
        library: str,
        case: Case,
        files: Mapping[str, str],
        variant: Variant,
        config_name: str | None,
    ) -> None:
        data = {name: np.array(load_array(path)) for name, path in files.items()}
        on_cpu, threads = variant.target is Target.CPU, variant.threads
        backend = _LIBRARIES[library] if on_cpu else torch_cuda_backend
        configs = backend.iter_configs(case, data, threads)
        self._measure_call = (
            measure_seconds_per_call if on_cpu else torch_cuda_backend.measure_seconds_per_call
        )
        self._trials: list[tuple[float, PeerConfig]] = []
        """The fallback configurations with their seconds per call, fastest first."""
        for config in (c for c in configs if config_name in (None, c.name)):
            try:
                # The first call starts the threads and compiles the code.
                for _ in range(_TRIAL_COUNT):
                    config.call()
            except Unsupported:
                if not self._trials:
                    raise
                continue
            if on_cpu:
                pin_threads(threads)
            seconds = min(self._measure_call(config.call) for _ in range(_TRIAL_COUNT))
            self._trials.append((seconds, config))
            if config_name:
                break
        self._trials.sort(key=lambda trial: trial[0])
        self._trial_seconds, self._config = self._trials.pop(0)

    def try_next_config(self) -> bool:
        """Switch to the next fastest configuration. Return False if there is none."""
        if not self._trials:
            return False
        self._trial_seconds, self._config = self._trials.pop(0)
        return True

    def get_trial_seconds(self) -> float:
        return self._trial_seconds

    def save_outputs(self, directory: str) -> tuple[str, list[str]]:
        """Save the outputs, and return the configuration's name and the files."""
        outputs = enumerate(self._config.compute_outputs())
        return self._config.name, [save_array(Path(directory, f"output{n}"), x) for n, x in outputs]

    def time_from_python(self) -> float:
        return self._measure_call(self._config.call)


class PeerRoot:
    create_runner = PeerRunner

    def get_versions(self) -> dict[str, str]:
        return {name: library.VERSION for name, library in _LIBRARIES.items()}


ROOT: ServesPeers = PeerRoot()
