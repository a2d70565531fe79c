"""Layout conversions to and from NCHW, annotated so that later rewrites can cancel them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm import relax, topi

from tvmbench.tuned.core.geometry import Convolution
from tvmbench.tuned.core.gpu import Gpu
from tvmbench.tuned.core.layouts import NCHW, NCP, NHWC, Layout
from tvmbench.tuned.core.processor import Processor
from tvmbench.tuned.core.rewriting import (
    UNFUSED,
    get_callee,
    get_producer,
    get_static_shape,
    get_tensor_dtype,
)
from tvmbench.tuned.microkernels import code
from tvmbench.tuned.microkernels.transpose import build_layout_transpose
from tvmbench.tvm_api import compat

_FROM, _TO = "tvmbench.from_layout", "tvmbench.to_layout"


class Image(NamedTuple):
    """A Relax expression for an image, and its layout."""

    value: Any
    layout: Layout


def _convert_layout(
    builder: relax.BlockBuilder, value: Any, nchw: Sequence[int], layout: Layout, is_to_nchw: bool
) -> Any:
    name = "to_nchw" if is_to_nchw else f"to_{str(layout).lower()}"
    attrs = {**UNFUSED, _FROM if is_to_nchw else _TO: str(layout)}
    if layout == NCP or 1 in (nchw[1], nchw[2] * nchw[3]):  # the memory order is unchanged
        shape = nchw if is_to_nchw else layout.get_shape(nchw)
        return compat.call_te(builder, topi.reshape, value, shape, name=name, attrs=attrs)
    if Gpu.get_current():
        source, destination = (layout, NCHW) if is_to_nchw else (NCHW, layout)
        return compat.call_te(
            builder,
            lambda x: destination.compute(
                nchw, lambda *indices: x[source.get_indices(*indices)], name
            ),
            value,
            name=name,
            attrs=attrs,
        )
    dtype, lanes = get_tensor_dtype(value), Processor.get_current().lanes
    function = build_layout_transpose(nchw, dtype, layout, is_to_nchw, lanes)
    return code.call_kernel(builder, name, function, [value], attrs=attrs)


def to_nchw(builder: relax.BlockBuilder, image: Image, nchw: Sequence[int]) -> Any:
    """Convert `image` to NCHW, in a call that `find_source_image` recognises."""
    return _convert_layout(builder, builder.emit(image.value), nchw, image.layout, is_to_nchw=True)


def find_source_image(builder: relax.BlockBuilder, value: Any) -> Image:
    """Return the input of the `to_nchw` call that defines `value`, or else `value` as NCHW."""
    call = get_producer(builder, value)
    if (function := get_callee(builder, call)) is not None and _FROM in function.attrs:
        return Image(call.args[1].fields[0], Layout.parse(str(function.attrs[_FROM])))
    return Image(value, NCHW)


def to_layout(builder: relax.BlockBuilder, value: Any, layout: Layout) -> Any:
    """Convert the NCHW `value` to `layout`, reusing its source image if that has this layout."""
    if layout == NCHW:
        return value
    if (source := find_source_image(builder, value)).layout == layout:
        return source.value
    return builder.emit(
        _convert_layout(builder, value, get_static_shape(value) or (), layout, is_to_nchw=False)
    )


def cancel_round_trip(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    """If `call` is the inverse of a preceding `to_nchw`, return the input of that `to_nchw`."""
    if (function := get_callee(builder, call)) is not None and _TO in function.attrs:
        source = find_source_image(builder, call.args[1].fields[0])
        if str(source.layout) == str(function.attrs[_TO]):
            return source.value
    return None


def get_conv_input(
    builder: relax.BlockBuilder, conv: Convolution, layout: Layout | None = None
) -> Image:
    """Return the input image of `conv`.

    NHWC data is not converted. NCHW data is converted to `layout`, which defaults to the layout of
    its source image.
    """
    if conv.layout == "NHWC":
        return Image(conv.data, NHWC)
    if layout:
        return Image(to_layout(builder, conv.data, layout), layout)
    source = find_source_image(builder, conv.data)
    return Image(conv.data, NCHW) if source.layout == NCP else source


def make_conv_result(builder: relax.BlockBuilder, conv: Convolution, image: Image) -> Any:
    """Return the expression that replaces `conv`: `image`, converted to the layout of `conv`."""
    return (
        image.value
        if image.layout.kind == conv.layout
        else to_nchw(builder, image, conv.output_shape)
    )
