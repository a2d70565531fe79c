"""Whole networks at inference, with seeded weights and their batch norms folded away."""

import itertools
import math

import numpy as np
from tvm import relax
from tvm.relax import op

from tvmbench.tvm_api.compat import TensorType


class Weights:
    """Draws constants that keep a layer's output about as large as its input."""

    def __init__(self):
        self._random = np.random.default_rng(0)

    def matrix(self, shape, terms, gain=1.0):
        return relax.const(
            self._random.standard_normal(shape, np.float32) * math.sqrt(gain / terms)
        )

    def near(self, value, shape):
        return relax.const(self._random.normal(value, 0.05, shape).astype(np.float32))


def _function(inputs, body):
    """A module whose `main` takes these names and types, and returns what `body` makes of them."""
    variables = [relax.Var(name, TensorType(*kind)) for name, kind in inputs.items()]
    builder = relax.BlockBuilder()
    with builder.function("main", variables):
        with builder.dataflow():
            result = builder.emit_output(body(builder.emit, *variables))
        builder.emit_func_output(result)
    return builder.get()


def _convolution(weights, x, inputs, outputs, size, stride=1, groups=1, gain=2.0):
    shape = outputs, inputs // groups, size, size
    kernel = weights.matrix(shape, math.prod(shape[1:]), gain)
    sums = op.nn.conv2d(x, kernel, strides=stride, padding=size // 2, groups=groups)
    return sums + weights.near(0, (outputs, 1, 1))


def _linear(weights, x, inputs, outputs):
    return op.matmul(x, weights.matrix((inputs, outputs), inputs)) + weights.near(0, outputs)


def _classifier(weights, x, channels):
    return _linear(weights, op.mean(x, [2, 3]), channels, 1000)


def resnet18(size):
    weights = Weights()

    def body(emit, x):
        x = emit(op.nn.max_pool2d(op.nn.relu(_convolution(weights, x, 3, 64, 7, 2)), 3, 2, 1))
        for inputs, outputs in itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]):
            stride = outputs // inputs
            inner = op.nn.relu(_convolution(weights, x, inputs, outputs, 3, stride))
            inner = _convolution(weights, inner, outputs, outputs, 3, gain=0.5)
            skip = (
                x if stride == 1 else _convolution(weights, x, inputs, outputs, 1, stride, gain=1)
            )
            x = emit(op.nn.relu(inner + skip))
        return _classifier(weights, x, 512)

    return _function({"image": ([1, 3, size, size], "float32")}, body)


# For each stage: the expansion, the channels, the number of blocks, and the first one's stride.
_MOBILENET_STAGES = [
    *[(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)],
    *[(6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)],
]


def mobilenet_v2(size):
    weights = Weights()

    def activated(*layer):
        return op.clip(_convolution(weights, *layer), 0.0, 6.0)

    def body(emit, x):
        x, inputs = emit(activated(x, 3, 32, 3, 2)), 32
        for expansion, outputs, blocks, first_stride in _MOBILENET_STAGES:
            for stride in [first_stride, *[1] * (blocks - 1)]:
                wide = inputs * expansion
                inner = x if expansion == 1 else activated(x, inputs, wide, 1)
                inner = activated(inner, wide, wide, 3, stride, wide)
                inner = _convolution(weights, inner, wide, outputs, 1, gain=0.5)
                x, inputs = emit(inner + x if inputs == outputs else inner), outputs
        return _classifier(weights, activated(x, 320, 1280, 1), 1280)

    return _function({"image": ([1, 3, size, size], "float32")}, body)


# For each stage: the expansion, the window, the channels, the blocks, and the first one's stride.
_EFFICIENTNET_STAGES = [
    *[(1, 3, 16, 1, 1), (6, 3, 24, 2, 2), (6, 5, 40, 2, 2), (6, 3, 80, 3, 2)],
    *[(6, 5, 112, 3, 1), (6, 5, 192, 4, 2), (6, 3, 320, 1, 1)],
]


def efficientnet_b0(size):
    weights = Weights()

    def activated(*layer):
        return op.nn.silu(_convolution(weights, *layer))

    def excited(x, channels, narrow):
        squeezed = activated(op.nn.adaptive_avg_pool2d(x, 1), channels, narrow, 1)
        return x * op.sigmoid(_convolution(weights, squeezed, narrow, channels, 1))

    def body(emit, x):
        x, inputs = emit(activated(x, 3, 32, 3, 2)), 32
        for expansion, window, outputs, blocks, first_stride in _EFFICIENTNET_STAGES:
            for stride in [first_stride, *[1] * (blocks - 1)]:
                wide = inputs * expansion
                inner = x if expansion == 1 else activated(x, inputs, wide, 1)
                inner = emit(activated(inner, wide, wide, window, stride, wide))
                inner = _convolution(weights, excited(inner, wide, inputs // 4), wide, outputs, 1)
                x, inputs = emit(inner + x if inputs == outputs else inner), outputs
        return _classifier(weights, activated(x, 320, 1280, 1), 1280)

    return _function({"image": ([1, 3, size, size], "float32")}, body)


def encoder(length, layers, width, heads):
    """BERT's layers: attention and a feed-forward part, each with a residual and a layer norm."""
    weights, features = Weights(), width // heads

    def normalised(x):
        return op.nn.layer_norm(x, weights.near(1, width), weights.near(0, width), axes=[-1])

    def by_head(x, axes):
        projected = op.reshape(_linear(weights, x, width, width), [1, length, heads, features])
        return op.permute_dims(projected, axes)

    def body(emit, x):
        for _ in range(layers):
            scores = op.matmul(by_head(x, [0, 2, 1, 3]), by_head(x, [0, 2, 3, 1]))
            shares = op.nn.softmax(scores * relax.const(features**-0.5, "float32"))
            mixed = op.permute_dims(op.matmul(shares, by_head(x, [0, 2, 1, 3])), [0, 2, 1, 3])
            attended = _linear(weights, op.reshape(mixed, [1, length, width]), width, width)
            x = emit(normalised(x + attended))
            hidden = op.nn.gelu(_linear(weights, x, width, 4 * width))
            x = emit(normalised(x + _linear(weights, hidden, 4 * width, width)))
        return x

    return _function({"tokens": ([1, length, width], "float32")}, body)


_GROUP = 32
"""How many 4-bit weights share a scale."""


def decode_step(past, width, heads, shared_heads, hidden):
    """One token through one layer of a Llama-like model.

    The packed weights are inputs, as in an LLM engine. As constants they would be unpacked once, at
    compile time.
    """
    weights, features = Weights(), width // heads
    cache = [1, shared_heads, past, features], "float32"
    projected = width + 2 * shared_heads * features
    matrices = {"qkv": (projected, width), "out": (width, width)}
    matrices |= {"gate_up": (2 * hidden, width), "down": (width, hidden)}

    def product(x, packed, name):
        outputs, inputs = matrices[name]
        shifts = relax.const(np.arange(0, 32, 4, dtype=np.uint32))
        nibbles = op.right_shift(op.expand_dims(packed, -1), shifts)
        values = op.astype(op.bitwise_and(nibbles, relax.const(15, "uint32")), "float32")
        groups = op.reshape(
            values - relax.const(7.5, "float32"), [outputs, inputs // _GROUP, _GROUP]
        )
        scales = weights.matrix((outputs, inputs // _GROUP, 1), 21 * inputs)
        return op.linear(x, op.reshape(groups * scales, [outputs, inputs]))

    def normalised(x):
        return op.nn.rms_norm(x, weights.near(1, width), axes=[-1])

    def body(emit, x, keys, values, qkv, out, gate_up, down):
        parts = emit(
            op.split(product(normalised(x), qkv, "qkv"), [width, (width + projected) // 2], -1)
        )
        # The query heads that share a key head are the rows of one product.
        query, key, value = (
            op.reshape(parts[n], [1, shared_heads, rows, features])
            for n, rows in enumerate([heads // shared_heads, 1, 1])
        )
        keys, values = (emit(op.concat(pair, 2)) for pair in ([keys, key], [values, value]))
        scores = op.matmul(query, op.permute_dims(keys, [0, 1, 3, 2]))
        shares = op.nn.softmax(scores * relax.const(features**-0.5, "float32"))
        x = emit(x + product(op.reshape(op.matmul(shares, values), [1, width]), out, "out"))
        halves = emit(op.split(product(normalised(x), gate_up, "gate_up"), 2, -1))
        x = x + product(op.nn.silu(halves[0]) * halves[1], down, "down")
        return relax.Tuple([x, keys, values])

    packed = {name: ([rows, columns // 8], "uint32") for name, (rows, columns) in matrices.items()}
    return _function({"x": ([1, width], "float32"), "keys": cache, "values": cache, **packed}, body)
