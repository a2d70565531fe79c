"""The fixed variants on which the timing studies run."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tvmbench.case.load import load_cases, load_table
from tvmbench.model.case import Case, RowFilter
from tvmbench.model.graph import Call
from tvmbench.model.variant import Fusion, Schedule, Target, Variant

_QUICK = {
    (Schedule.STOCK, 1): """
        depthwise/nchw[c=32,hw=112,s=1,d=1] depthwise/nchw[c=144,hw=56,s=2,d=1]
        depthwise/nchw_bias_relu[c=512,hw=14,m=1] depthwise/nhwc[c=576,hw=33,s=1,d=2]
        depthwise/nhwc_bias_relu[c=64,hw=56,m=2]
        pool_reshape/resnet18_head pool_reshape/vgg_flatten pool_reshape/resnet18_classifier
        softmax/softmax[bert_128] softmax/softmax[classifier] softmax/log_softmax[ssd]
        softmax/softmax[segmentation] winograd/odd[nchw]""",
    (Schedule.TUNED, 1): """
        depthwise/nchw[c=576,hw=33,s=1,d=2] depthwise/nchw_bias_relu[c=64,hw=56,m=2]
        depthwise/nhwc[c=32,hw=112,s=1,d=1] depthwise/nhwc_bias_relu[c=512,hw=14,m=1]
        pool_reshape/mobilenet_squeeze pool_reshape/resnet18_classifier
        softmax/softmax[bert_128] softmax/softmax[ssd] softmax/log_softmax[segmentation]
        winograd/nchw[c=64,hw=56] winograd/nchw[c=256,hw=14] winograd/nhwc[c=128,hw=28]
        winograd/nhwc[c=512,hw=7] winograd/strided""",
    (Schedule.TUNED, 2): """
        depthwise/nhwc[c=144,hw=56,s=2,d=1] softmax/log_softmax[bert_128]
        winograd/nhwc[c=128,hw=28]""",
}
GRAPHS = {
    "softmax": ("16, 128", "nn.softmax(x)"),
    "product": ("24, 24", "matmul(x, x)"),
    "elementwise": ("256, 256", "nn.relu(multiply(x, x))"),
    "row_sums": ("64, 257", "sum(x, 1)"),
    "pool": ("1, 8, 30, 30", "nn.max_pool2d(x, 3, 2, 1)"),
    "transpose": ("96, 200", "permute_dims(x)"),
    "tanh": ("5, 301", "tanh(x)"),
    "resize": ("1, 4, 16, 17", "image.resize2d(x, [24, 24])"),
    "average": ("1, 16, 28, 28", "nn.avg_pool2d(x, 2, 2)"),
    "concat": ("48, 131", "concat([x, negative(x)], 1)"),
}
_CACHE_BOUND = {
    "transpose_in_l2": ("200, 200", "permute_dims(x)"),
    "sum_in_l2": ("300, 320", "add(x, x)"),
    "columns_in_l2": ("256, 256", "max(x, 0)"),
}
_TO_REPEAT = {
    (Schedule.TUNED, 1): """
        pool_reshape/resnet18_classifier pool_reshape/vgg_flatten softmax/softmax[classifier]
        depthwise/nhwc_bias_relu[c=512,hw=14,m=1]""",
    (Schedule.TUNED, 2): """
        softmax/log_softmax[bert_128] depthwise/nhwc[c=144,hw=56,s=2,d=1]
        depthwise/nchw_bias_relu[c=512,hw=14,m=1]""",
}
_SLOW_WHEN_REPEATED = {
    (Schedule.STOCK, 1): "depthwise/nchw[c=32,hw=112,s=1,d=1] softmax/softmax[bert_128]",
    (Schedule.TUNED, 1): "winograd/nchw[c=64,hw=56] softmax/log_softmax[segmentation]",
    (Schedule.TUNED, 2): "winograd/nhwc[c=128,hw=28]",
}
# The input shape, the graph, the schedule and the thread count.
_VALIDATION = [
    ("12, 96", "nn.log_softmax(x)", Schedule.STOCK, 1),
    ("28, 28", "matmul(x, permute_dims(x))", Schedule.STOCK, 1),
    ("200, 180", "add(abs(x), multiply(x, x))", Schedule.STOCK, 1),
    ("48, 300", "mean(x, [1])", Schedule.STOCK, 1),
    ("1, 6, 26, 26", "nn.max_pool2d(x, 2, 1)", Schedule.STOCK, 1),
    ("64, 120", "flip(x, 1)", Schedule.STOCK, 1),
    ("7, 211", "sigmoid(x)", Schedule.STOCK, 1),
    ("1, 4, 30, 30", "nn.pad(x, [0, 0, 0, 0, 1, 1, 1, 1])", Schedule.STOCK, 1),
    ("90, 130", "min(x, 0)", Schedule.STOCK, 1),
    ("20, 150", "nn.gelu(x)", Schedule.TUNED, 1),
    ("32, 256", "nn.softmax(x)", Schedule.TUNED, 1),
    ("64, 64", "matmul(x, x)", Schedule.TUNED, 1),
    ("1, 32, 28, 28", "nn.avg_pool2d(x, 3, 1, 1)", Schedule.TUNED, 1),
    ("128, 160", "permute_dims(x)", Schedule.TUNED, 1),
    ("8, 512", "exp(negative(abs(x)))", Schedule.STOCK, 1),
    ("1, 128, 7, 7", "nn.adaptive_avg_pool2d(x, 1)", Schedule.TUNED, 1),
    ("300, 100", "sum(multiply(x, x), 1)", Schedule.TUNED, 1),
    ("128, 384", "nn.softmax(x)", Schedule.TUNED, 2),
    ("128, 128", "matmul(x, x)", Schedule.TUNED, 2),
    ("1, 64, 40, 40", "nn.max_pool2d(x, 3, 2, 1)", Schedule.TUNED, 2),
]
type Subject = tuple[Case, Variant]


def _limit_to_variant(case: Case, schedule: Schedule, threads: int) -> Subject:
    variant = Variant(Target.CPU, Fusion.ON, schedule, threads)
    only = RowFilter({axis: (value,) for axis, value in variant.axes.items()})
    return replace(case, only=only), variant


def _load_bundled(names: Mapping[tuple[Schedule, int], str]) -> list[Subject]:
    cases = {case.id: case for case in load_cases()}
    return [
        _limit_to_variant(cases[name], *axes)
        for axes, text in names.items()
        for name in text.split()
    ]


def _load_graph(name: str, shape: str, graph: str) -> Case:
    table = {"inputs": {"x": f"float32[{shape}]"}, "graph": graph}
    return load_table(Path("study.toml"), name, table)


def load_fast_subjects() -> list[Subject]:
    """Return thirty variants that take under 10 ms per call."""
    return _load_bundled(_QUICK)


def load_repeatable_subjects() -> list[Subject]:
    """Return twenty variants that take up to 20 ms when their work is repeated 100 times."""
    cases = (_load_graph(name, *row) for name, row in (GRAPHS | _CACHE_BOUND).items())
    return [
        *(_limit_to_variant(case, Schedule.STOCK, 1) for case in cases),
        *_load_bundled(_TO_REPEAT),
    ]


def load_validation_subjects() -> list[Subject]:
    """Return twenty more repeatable variants, which were not used to choose any constant."""
    return [
        _limit_to_variant(_load_graph(f"graph{index}", shape, graph), schedule, threads)
        for index, (shape, graph, schedule, threads) in enumerate(_VALIDATION)
    ]


def load_slow_subjects() -> list[Subject]:
    return _load_bundled(_SLOW_WHEN_REPEATED)


def build_resnet18(schedule: Schedule) -> Subject:
    """Return ResNet-18 with seeded weights."""
    weights: dict[str, object] = {}

    def add_convolution(x: str, inputs: int, outputs: int, size: int, stride: int) -> str:
        bound, name = (3 / (inputs * size**2)) ** 0.5, f"w{len(weights)}"
        shape = [outputs, inputs, size, size]
        weights[name] = {"type": f"float32{shape}", "range": [-bound, bound]}
        return f"nn.conv2d({x}, {name}, strides={stride}, padding={size // 2})"

    lines = [f"y0 = nn.max_pool2d(nn.relu({add_convolution('x', 3, 64, 7, 2)}), 3, 2, 1)"]
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    for block, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        x, stride = f"y{block}", outputs // inputs
        inner = f"nn.relu({add_convolution(x, inputs, outputs, 3, stride)})"
        skip = x if stride == 1 else add_convolution(x, inputs, outputs, 1, stride)
        lines += [
            f"y{block + 1} = nn.relu(add({add_convolution(inner, outputs, outputs, 3, 1)}, {skip}))"
        ]
    weights["classes"] = "float32[512, 1000]"
    graph = "\n".join([*lines, "matmul(mean(y8, [2, 3]), classes)"])
    table = {"inputs": {"x": "float32[1, 3, 224, 224]"}, "weights": weights, "graph": graph}
    return _limit_to_variant(load_table(Path("study.toml"), "resnet18", table), schedule, 1)


def add_repeat_pass(case: Case, times: int, extra_rounds: int) -> Case:
    """Repeat each kernel's work `times` times, and `extra_rounds` more times on the new TVM."""
    return replace(case, passes=(Call("Repeat", (1, times, extra_rounds), {}),))
