"""Changes the layouts of convolutions, and propagates each layout to the operators that follow."""

from typing import Any

import numpy as np
from tvm import relax

from tvmbench.tuned.core.geometry import Convolution
from tvmbench.tuned.core.gpu import Gpu
from tvmbench.tuned.core.layouts import NCHW, NCP
from tvmbench.tuned.core.rewriting import (
    Replacement,
    get_operator_name,
    get_static_shape,
    make_constant,
    make_rewrite_pass,
)
from tvmbench.tuned.rewrites import conversions, direct, sliding_windows
from tvmbench.tuned.rewrites.conversions import Image
from tvmbench.tvm_api import compat

_ELEMENTWISE = {
    *("abs", "negative", "floor", "ceil", "round", "exp", "log", "sqrt", "rsqrt", "square", "erf"),
    *("sigmoid", "tanh", "clip", "astype", "add", "subtract", "multiply", "divide", "power"),
    *("maximum", "minimum", "left_shift", "right_shift", "nn.relu", "nn.relu6", "nn.leakyrelu"),
    *("nn.silu", "nn.gelu", "nn.gelu_tanh"),
}
_POOL_ATTRIBUTES = ("pool_size", "strides", "padding", "dilation", "ceil_mode", "count_include_pad")


def BlockChannels() -> Any:
    """Return a pass that converts convolutions with constant weights to NCHWc (NCHW4c for int8).

    Elementwise operators, pools, concatenations and depthwise convolutions keep the layout of their
    operands, so a chain of them converts its layout only at the start and the end.
    """
    return make_rewrite_pass("nchwc", _rewrite_call, relax.transform.EliminateCommonSubexpr())


def _rewrite_call(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    if conv := Convolution.from_call(call):
        return _rewrite_convolution(builder, conv) if conv.has_constant_weights else None
    if (value := conversions.cancel_round_trip(builder, call)) is not None:
        return Replacement(None, value)
    name = get_operator_name(call) or ""
    propagate = _propagate_elementwise if name in _ELEMENTWISE else _PROPAGATORS.get(name)
    if not propagate or len(shape := get_static_shape(call) or ()) != 4 or 0 in shape:
        return None
    image = propagate(builder, call)
    return image and Replacement(None, conversions.to_nchw(builder, image, shape))


def _rewrite_convolution(builder: relax.BlockBuilder, conv: Convolution) -> Any:
    on_cpu = not Gpu.get_current()  # on a GPU, a blocked layout doesn't speed up float32
    if on_cpu and conv.is_depthwise:
        if conv.layout != "NCHW":
            return None
        name, image = "row_windows", sliding_windows.rewrite_channelwise_depthwise(builder, conv)
    elif on_cpu and conv.is_float:
        image = direct.rewrite_float_conv(builder, conv)
        name = "nchwc" if image and image.layout.block else "packed_weights"
    else:
        name, image = "nchw4c", direct.rewrite_int8_conv(builder, conv)
    return image and Replacement(name, conversions.make_conv_result(builder, conv, image))


def _propagate_elementwise(builder: relax.BlockBuilder, call: relax.Call) -> Image | None:
    shape = get_static_shape(call) or ()
    tensors = [a for a in call.args if isinstance(compat.get_type(a), compat.TensorType)]
    full_tensors = [tensor for tensor in tensors if get_static_shape(tensor) == shape]
    layouts = (conversions.find_source_image(builder, tensor).layout for tensor in full_tensors)
    if not (layout := next((candidate for candidate in layouts if candidate != NCHW), None)):
        return None

    def is_convertible(tensor: Any) -> bool:
        """Return whether `tensor` is an image with these channels, a scalar or a constant."""
        tensor_shape = get_static_shape(tensor)
        image = tensor_shape is not None and len(tensor_shape) == 4 and tensor_shape[1] == shape[1]
        is_broadcastable = image and (
            layout != NCP or tensor_shape is None or tensor_shape[2:] in (shape[2:], (1, 1))
        )
        return is_broadcastable or tensor_shape == () or compat.is_constant(tensor)

    def convert_operand(operand: Any) -> Any:
        if not any(map(operand.same_as, tensors)) or get_static_shape(operand) == ():
            return operand
        if compat.is_constant(operand):
            return make_constant(
                layout.convert_array(np.asarray(compat.get_constant_array(operand)), shape)
            )
        return conversions.to_layout(builder, operand, layout)

    if not all(map(is_convertible, tensors)):
        return None
    return Image(relax.Call(call.op, list(map(convert_operand, call.args)), call.attrs), layout)


def _propagate_pool(builder: relax.BlockBuilder, call: relax.Call) -> Image | None:
    value, layout = conversions.find_source_image(builder, call.args[0])
    if layout in (NCHW, NCP) or (call.attrs.layout, call.attrs.out_layout) != ("NCHW", "NCHW"):
        return None
    name = (get_operator_name(call) or "").removeprefix("nn.")
    names = ("output_size",) if name.startswith("adaptive") else _POOL_ATTRIBUTES
    settings = {setting: getattr(call.attrs, setting) for setting in names}
    return Image(getattr(relax.op.nn, name)(value, layout=str(layout), **settings), layout)


def _propagate_concat(builder: relax.BlockBuilder, call: relax.Call) -> Image | None:
    parts = [
        conversions.find_source_image(builder, part) for part in getattr(call.args[0], "fields", ())
    ]
    layouts = {part.layout for part in parts}
    if len(layouts) != 1 or not parts[0].layout.block or call.attrs.axis not in (1, -3):
        return None
    return Image(relax.op.concat([part.value for part in parts], axis=1), parts[0].layout)


_PROPAGATORS = {
    **dict.fromkeys(("nn.max_pool2d", "nn.avg_pool2d", "nn.adaptive_avg_pool2d"), _propagate_pool),
    "concat": _propagate_concat,
}
