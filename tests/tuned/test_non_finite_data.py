"""`tuned` applies Winograd only for finite data."""

import inspect

import numpy as np
import pytest

from tvmbench.asv.tracking import benchmarks_for
from tvmbench.model.result import Status
from tvmbench.storage.rules_version import get_rules_version

MODULE = """
import numpy as np
from tvm import relax

def build():
    weights = np.ones((4, 4, 3, 3), "float32")
    weights[1, 2, 1, 1] = np.inf
    x, builder = relax.Var("x", relax.TensorType([1, 4, 6, 6], "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            y = builder.emit_output(relax.op.nn.conv2d(x, relax.const(weights), padding=[1, 1]))
        builder.emit_func_output(y)
    return builder.get()
"""


def make_case(directory, tensor, source, value):
    """Return a convolution whose `tensor` has `value` in one element."""
    shapes = {"inputs.x": [1, 4, 6, 6], "weights.w": [4, 4, 3, 3]}
    data = np.random.default_rng(0).normal(size=shapes[tensor]).astype("float32")
    data[0, 1, 1, 1] = value
    np.save(directory / "data.npy", data)
    sources = {"file": "file = 'data.npy'", "values": f"values = {data.ravel().tolist()}"}
    types = {name: f"'float32{shape}'" for name, shape in shapes.items()}
    types[tensor] = f"{{ type = {types[tensor]}, {sources[source]} }}"
    rows = "".join(f"{name} = {text}\n" for name, text in types.items())
    return f"[conv]\n{rows}graph = 'nn.conv2d(x, w, padding=[1, 1])'\n"


@pytest.mark.parametrize(
    ("tensor", "source", "value"),
    [
        ("inputs.x", "file", np.nan),
        ("inputs.x", "values", -np.inf),
        ("weights.w", "file", np.inf),
        ("inputs.x", "file", 0.5),
    ],
)
def test_non_finite_data_disables_winograd_and_changes_history_version(
    check, case_file, tmp_path, tensor, source, value
):
    text = make_case(tmp_path, tensor, source, value)
    (result,) = check(text, schedule="tuned")
    assert result.status is Status.PASS
    assert ("winograd" in result.metrics["rewrites"]) == np.isfinite(value)

    (holder,) = benchmarks_for([case_file(text)]).values()
    benchmarks = dict(inspect.getmembers(holder, inspect.isfunction))
    version = benchmarks["mine.conv.track_tuned_time"].version
    assert version.endswith(get_rules_version("cpu")) == np.isfinite(value)


def test_non_finite_module_constant_disables_winograd(check, tmp_path):
    (tmp_path / "network.py").write_text(MODULE)
    text = "[conv]\ninputs.x = 'float32[1, 4, 6, 6]'\nmodule = 'network.py:build'"
    (result,) = check(text, schedule="tuned")
    assert result.status is Status.PASS
    assert "winograd" not in result.metrics["rewrites"]
