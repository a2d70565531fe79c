"""Generators of random cases for each family of operators that `tuned` has rules for.

Each generator returns the arguments of `make_case_toml`: a graph, the shape of `x`, extra TOML
lines and optionally a dtype.
"""

import random

from support import make_case_toml

SIZES = (1, 2, 3, 4, 7, 8, 13, 16, 17, 24, 33, 37, 64)
EPILOGUES = ("{}", "nn.relu({})", "exp(negative(abs({})))", "flatten({})", "permute_dims({})")


def format_shape(layout, **sizes):
    return ", ".join(str(sizes[axis]) for axis in layout)


def generate_convolution(rng):
    groups = rng.choice([1, 1, 1, 2, *rng.sample(SIZES, 3)])
    inputs, outputs = rng.choices(SIZES[:9], k=2) if groups < 3 else (1, rng.choice([1, 1, 2, 3]))
    window, strides, dilation = [3, 3], [1, 1], [1, 1]
    if rng.random() < 0.6:
        window, strides, dilation = (rng.choices(range(1, n), k=2) for n in (5, 4, 3))
    h, w = (d * (k - 1) + rng.choice(SIZES) for k, d in zip(window, dilation, strict=True))
    data, kernel = rng.choice([("NCHW", "OIHW"), ("NHWC", "HWIO"), ("NHWC", "OHWI")])
    weights = format_shape(kernel, O=groups * outputs, I=inputs, H=window[0], W=window[1])
    padding = rng.choices(range(3), k=4)
    return (
        f"nn.conv2d(x, w, {strides}, {padding}, {dilation}, {groups}, {data!r}, {kernel!r})",
        format_shape(data, N=rng.choice([1, 2]), C=groups * inputs, H=h, W=w),
        f"{rng.choice(['weights'] * 3 + ['inputs'])}.w = 'float32[{weights}]'",
    )


def generate_pooling(rng):
    layout, window = rng.choice(["NCHW", "NHWC"]), rng.choices(range(1, 4), k=2)
    h, w = (k - 1 + rng.choice(SIZES) for k in window)
    window_attributes = (
        f"{window}, {rng.choices(range(1, 4), k=2)}, {[rng.randrange(k) for k in window]}"
    )
    call = rng.choice(
        [
            f"nn.max_pool2d(x, {window_attributes}",
            f"nn.avg_pool2d(x, {window_attributes}",
            "nn.adaptive_avg_pool2d(x, 1",
        ]
    )
    shape = format_shape(layout, N=rng.choice([1, 3]), C=rng.choice(SIZES), H=h, W=w)
    return f"{call}, layout={layout!r})", shape, ""


def generate_along_an_axis(rng):
    shape = rng.choices(SIZES[:9], k=rng.randrange(3))
    shape.insert(rng.randint(0, len(shape)), rng.choice([*SIZES, 197, 257, 1000]))
    name = rng.choice(["nn.softmax", "nn.log_softmax"] * 2 + ["sum", "max", "mean"])
    keep = "" if "soft" in name else ", keepdims=True"
    return f"{name}(x, axis={rng.randrange(len(shape))}{keep})", str(shape)[1:-1], ""


def generate_matrix_product(rng):
    rows, inner, columns = rng.choices(SIZES, k=3)
    shape = rng.choice([f"{rows}, {inner}", f"3, {rows}, {inner}"])
    return "matmul(x, w)", shape, f"weights.w = 'float32[{inner}, {columns}]'"


CHANNELS = (1, 3, 4, 8, 13, 16, 19, 32, 48, 64)


def generate_wide_convolution(rng):
    """Generate a float32 or 8-bit convolution with enough channels for a blocked layout."""
    groups, dtype = rng.choice([1, 1, 1, 2]), rng.choice(["float32", "float32", "int8", "uint8"])
    inputs, outputs = rng.choices(CHANNELS, k=2)
    window = rng.choice([[1, 1], [1, 1], [3, 3], rng.choices(range(1, 5), k=2)])
    strides, dilation = (rng.choice([[1, 1], [1, 1], rng.choices([1, 2], k=2)]) for _ in "sd")
    h, w = (d * (k - 1) + rng.choice(SIZES[:12]) for k, d in zip(window, dilation, strict=True))
    data, kernel = rng.choice([("NCHW", "OIHW"), ("NCHW", "OIHW"), ("NHWC", "HWIO")])
    weights = format_shape(kernel, O=groups * outputs, I=inputs, H=window[0], W=window[1])
    padding = rng.choice([0, rng.choices(range(3), k=4)])
    integer = dtype != "float32"
    options = f"{strides}, {padding}, {dilation}, {groups}, {data!r}, {kernel!r}"
    call = f"nn.conv2d(x, w, {options}, None, {'int32' if integer else None!r})"
    return (
        f"astype({call}, 'float64')" if integer else call,
        format_shape(data, N=rng.choice([1, 2]), C=groups * inputs, H=h, W=w),
        f"weights.w = '{'int8' if integer else dtype}[{weights}]'",
        dtype,
    )


def generate_chain(rng):
    """Generate four NCHW layers, to test the propagation of a blocked layout."""
    channels = input_channels = rng.choice(CHANNELS)
    graph, weights = "x", []
    for layer_index in range(4):
        outputs, window = rng.choice(CHANNELS[3:]), rng.choice([1, 1, 3, 3, 5])
        kind = (
            rng.choice(["dense", "depthwise", "pool", "bias", "residual"])
            if layer_index
            else "dense"
        )
        name, window_attributes = f"w{layer_index}", f"padding={window // 2}"
        if kind == "dense":
            weights.append((name, [outputs, channels, window, window]))
            graph, channels = f"nn.conv2d({graph}, {name}, {window_attributes})", outputs
        elif kind == "depthwise":
            weights.append((name, [channels, 1, window, window]))
            graph = f"nn.conv2d({graph}, {name}, {window_attributes}, groups={channels})"
        elif kind == "pool":
            graph = (
                f"nn.{rng.choice(['max', 'avg'])}_pool2d({graph}, {window}, {window_attributes})"
            )
        elif kind == "bias":
            weights.append((name, [channels, 1, 1]))
            graph = f"clip(add({name}, {graph}), -9, 9)"
        else:
            other = "x" if channels == input_channels else "mean(x, axis=1, keepdims=True)"
            graph = f"multiply({graph}, {other})"
    declared = (f"weights.{n} = {{ type = 'float32{s}', range = [-0.2, 0.2] }}" for n, s in weights)
    h, w = rng.choices(SIZES[:10], k=2)
    return graph, f"{rng.choice([1, 2])}, {input_channels}, {h}, {w}", "\n".join(declared)


def generate_gradient(rng):
    window, strides = rng.choices(range(1, 5), k=2), rng.choices(range(1, 4), k=2)
    padding, image = (
        [rng.randrange(k) for k in window],
        [k - 1 + rng.choice(SIZES) for k in window],
    )
    h, w = (
        (n + 2 * p - k) // s + 1 for n, p, k, s in zip(image, padding, window, strides, strict=True)
    )
    channels, multiplier = rng.choice(SIZES), rng.choice([1, 1, 2])
    call_prefix, sizes, operand_shape = rng.choice(
        [
            ("input(x, w", image, [*window, channels, multiplier]),
            ("weight(w, x", window, [2, *image, channels]),
        ]
    )
    call = f"nn.depthwise_conv2d_backward_{call_prefix}, {sizes}, {strides}, {padding})"
    return call, f"2, {h}, {w}, {channels * multiplier}", f"inputs.w = 'float32{operand_shape}'"


def generate_for_tensor_cores(rng):
    """Generate a convolution whose channel counts usually meet the tensor cores' requirements."""
    dtype = rng.choice(["int8", "int4", "float16"])
    unit = {"int8": 16, "int4": 32, "float16": 16}[dtype]
    inputs, outputs = unit * rng.randint(1, 3), rng.choice([32, 64, 96, 8 if unit == 32 else 16])
    batch, (h, w) = rng.choice([1, 8, 13, 24]), (2 + n for n in rng.choices(SIZES[:6], k=2))
    padding = rng.choices(range(3), k=4)
    if dtype == "float16":
        call = f"nn.conv2d(x, w, 1, {padding}, 1, 1, 'NHWC', 'HWIO')"
        shape, weights = [batch, h, w, inputs], [3, 3, inputs, outputs]
    else:
        window_attributes = f"{rng.choices([1, 2], k=2)}, {padding}, {[1, rng.choice([1, 2])]}"
        call = f"nn.conv2d(x, w, {window_attributes}, 1, 'HWNC', 'HWOI', out_dtype='int32')"
        call, shape = f"astype({call}, 'float64')", [h, w, batch, inputs]
        weights = [rng.randint(1, 3), rng.randint(1, 2), outputs, inputs]
    return call, str(shape)[1:-1], f"weights.w = '{dtype}{weights}'", dtype


FAMILIES = (
    generate_convolution,
    generate_wide_convolution,
    generate_chain,
    generate_gradient,
    generate_pooling,
    generate_along_an_axis,
    generate_matrix_product,
)


def generate_case_toml(family, seed):
    """Return the TOML of one case from the generator `family`, named after `family` and `seed`."""
    rng = random.Random(name := f"{family.__name__.removeprefix('generate_')}{seed}")
    graph, *rest = family(rng)
    return make_case_toml(rng.choice(EPILOGUES).format(graph), *rest, name=name)
