"""Describes the Relax frontends whose model has no file format that a case can refer to.

A case for such a frontend replays the script on each TVM.
"""

import copy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tvmbench.model.case import Tensor
from tvmbench.model.script_trace import Array
from tvmbench.model.tensor_files import is_float
from tvmbench.tvm_api.traversal import UnsupportedConstruct
from tvmbench.worker import exported


class Converter(NamedTuple):
    package: str
    """The subpackage of `tvm.relax.frontend`."""
    parameters: tuple[str, ...]
    """The names of the leading positional parameters."""


CONVERTERS = {
    "from_fx": Converter("torch", ("model", "input_info")),
    "dynamo_capture_subgraphs": Converter("torch", ("model",)),
    "from_tflite": Converter("tflite", ("model", "shape_dict", "dtype_dict")),
    "from_stablehlo": Converter("stablehlo", ("model", "input_info")),
}


@dataclass(frozen=True)
class Conversion:
    """A call of one of `CONVERTERS`."""

    function: str
    arguments: Mapping[str, Any]

    def declare_inputs(self) -> list[Tensor]:
        """Return the model's inputs without using the module, for a conversion that failed."""
        try:
            if self.function == "from_tflite":
                signature = self._read_tflite_inputs()
            else:
                signature = self.arguments["input_info"]
            typed = [
                (str(dtype).removeprefix("torch."), tuple(map(int, shape)))
                for shape, dtype in signature
            ]
        except (KeyError, TypeError):
            raise UnsupportedConstruct(
                f"a failing {self.function} without static input types"
            ) from None
        return [
            Tensor(f"input_{index}", dtype, shape, shape)
            for index, (dtype, shape) in enumerate(typed)
        ]

    def _read_tflite_inputs(self) -> list[tuple[Sequence[int], str]]:
        graph = self.arguments["model"].Subgraphs(0)
        dtypes = {
            code: name.lower()
            for name, code in vars(sys.modules["tflite"].TensorType).items()
            if name.isupper()
        }
        signature = []
        for tensor in (graph.Tensors(graph.Inputs(index)) for index in range(graph.InputsLength())):
            name, shape = (
                tensor.Name().decode(),
                list(map(tensor.Shape, range(tensor.ShapeLength()))),
            )
            shape = (self.arguments.get("shape_dict") or {}).get(name, shape)
            dtype = (self.arguments.get("dtype_dict") or {}).get(name, dtypes[tensor.Type()])
            signature.append((shape, dtype))
        return signature

    def run_framework(
        self, inputs: Sequence[Tensor], values: Sequence[Array | None]
    ) -> tuple[list[Array], list[Array]] | None:
        """Return the inputs and the outputs of a PyTorch model, or None if it cannot be run.

        An input whose entry in `values` is None gets seeded random values.
        """
        if self.function != "from_fx" or self.arguments.get("custom_convert_map"):
            return None
        rng = np.random.default_rng(0)
        arrays = [
            _make_input(tensor, rng) if value is None else value
            for tensor, value in zip(inputs, values, strict=True)
        ]
        try:
            with sys.modules["torch"].no_grad():
                model = copy.deepcopy(self.arguments["model"]).eval()
                result = model(*(exported.to_torch_tensor(array.copy()) for array in arrays))
            return arrays, exported.flatten_to_arrays(result)
        except Exception:
            return None


def _make_input(tensor: Tensor, rng: np.random.Generator) -> Array:
    """Generate random values for `tensor`. Integers are 0 or 1, so that they are valid indices."""
    values = (
        rng.normal(size=tensor.shape)
        if is_float(tensor.dtype)
        else rng.integers(0, 2, tensor.shape)
    )
    return np.asarray(values).astype(tensor.dtype)
