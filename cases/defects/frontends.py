"""Models that a frontend converts incorrectly, each with a NumPy reference."""

import numpy as np

from tvmbench.tvm_api.lazy_imports import import_with_fallback


def _convert_onnx(graph):
    onnx = import_with_fallback("onnx")
    from tvm.relax.frontend.onnx import from_onnx

    return from_onnx(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}'))


def build_thresholded_relu():
    return _convert_onnx("g (float[4] x) => (float[4] y) { y = ThresholdedRelu(x) }")


def compute_thresholded_relu(x):
    return np.where(x > 1, x, 0)


def build_conv_transpose():
    return _convert_onnx(
        """g (float[1, 1, 3, 3] x, float[1, 1, 3, 3] w) => (float[1, 1, 5, 5] y) {
            y = ConvTranspose <strides = [2, 2], output_shape = [5, 5]> (x, w)
        }"""
    )


def compute_conv_transpose(x, w):
    uncropped = np.zeros((1, 1, 7, 7), x.dtype)
    for row, column in np.ndindex(3, 3):
        uncropped[..., 2 * row : 2 * row + 3, 2 * column : 2 * column + 3] += (
            x[0, 0, row, column] * w
        )
    return uncropped[..., 1:-1, 1:-1]


def build_nearest_upsample():
    torch = import_with_fallback("torch")
    from tvm.relax.frontend.torch import from_fx

    class Upsample(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.interpolate(x, scale_factor=2.0, mode="nearest")

    return from_fx(torch.fx.symbolic_trace(Upsample()), [((1, 1, 4, 4), "float32")])


def compute_nearest_upsample(x):
    return x.repeat(2, axis=2).repeat(2, axis=3)
