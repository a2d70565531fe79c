"""Normalisations, attention and losses."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvmbench.reference.operators import summation
from tvmbench.reference.operators.reductions import softmax
from tvmbench.reference.operators.table import (
    Array,
    OperatorTable,
    Rounding,
    get_option,
    require_float,
)

table = OperatorTable()
Axes = int | Sequence[int]


def _normalize_axes(x: Array, axes: Axes) -> tuple[int, ...]:
    return np.lib.array_utils.normalize_axis_tuple(axes, x.ndim)


def _align_to_axes(values: Array, x: Array, axes: Axes) -> Array:
    """Reshape `values`, whose dimensions correspond to `axes` of `x`, to broadcast against `x`."""
    normalized_axes = _normalize_axes(x, axes)
    if values.shape != tuple(x.shape[axis] for axis in normalized_axes):
        raise ValueError(f"a parameter of shape {list(values.shape)} does not fit axes {axes}")
    other_axes = tuple(axis for axis in range(x.ndim) if axis not in normalized_axes)
    return np.expand_dims(values.transpose(np.argsort(normalized_axes)), other_axes)


def _normalize(x: Array, axes: Axes, epsilon: float) -> Any:
    centred = require_float(x) - summation.compute_mean(x, axes, keepdims=True)
    return centred / np.sqrt(summation.compute_mean(centred**2, axes, keepdims=True) + epsilon)


def _apply_affine(
    x: Array, gamma: Array, beta: Array, axes: Axes, center: bool, scale: bool
) -> Any:
    scaled = x * _align_to_axes(gamma, x, axes) if scale else x
    return scaled + _align_to_axes(beta, x, axes) if center else scaled


def _count_normalized_elements(arguments: Mapping[str, Any]) -> float:
    x = arguments["data"]
    return math.prod(x.shape[axis] for axis in _normalize_axes(x, arguments["axes"]))


@table.add("nn.layer_norm", Rounding.ABSOLUTE, _count_normalized_elements)
def layer_norm(
    data: Array,
    gamma: Array,
    beta: Array,
    axes: Axes,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Any:
    return _apply_affine(_normalize(data, axes, epsilon), gamma, beta, axes, center, scale)


@table.add("nn.instance_norm", Rounding.ABSOLUTE, _count_normalized_elements)
def instance_norm(
    data: Array,
    gamma: Array,
    beta: Array,
    channel_axis: int,
    axes: Axes,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Any:
    return _apply_affine(_normalize(data, axes, epsilon), gamma, beta, channel_axis, center, scale)


@table.add("nn.group_norm", Rounding.ABSOLUTE, _count_normalized_elements)
def group_norm(
    data: Array,
    gamma: Array,
    beta: Array,
    num_groups: int,
    channel_axis: int,
    axes: Axes,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Any:
    (channel,) = _normalize_axes(data, channel_axis)
    grouped = data.reshape(*data.shape[:channel], num_groups, -1, *data.shape[channel + 1 :])
    reduced_axes = [channel + 1, *(axis + (axis > channel) for axis in _normalize_axes(data, axes))]
    normalised = _normalize(grouped, reduced_axes, epsilon).reshape(data.shape)
    return _apply_affine(normalised, gamma, beta, channel, center, scale)


@table.add("nn.rms_norm", Rounding.RELATIVE, _count_normalized_elements)
def rms_norm(data: Array, weight: Array, axes: Axes = -1, epsilon: float = 1e-5) -> Any:
    power = summation.compute_mean(require_float(data) ** 2, axes, keepdims=True)
    return data / np.sqrt(power + epsilon) * _align_to_axes(weight, data, axes)


@table.add(
    "nn.batch_norm",
    Rounding.ABSOLUTE,
    lambda a: a["data"].size / max(a["gamma"].size, 1) if a["training"] else 1,
)
def batch_norm(
    data: Array,
    gamma: Array,
    beta: Array,
    moving_mean: Array,
    moving_var: Array,
    axis: int,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
    momentum: float = 0.1,
    training: bool = True,
) -> list[Any]:
    other_axes = tuple(
        other for other in range(data.ndim) if other not in _normalize_axes(data, axis)
    )
    moving = [moving_mean, moving_var]
    statistics = (
        [summation.compute_mean(data, other_axes), summation.compute_variance(data, other_axes)]
        if training
        else moving
    )
    mean, variance = statistics
    standard_deviation = np.sqrt(_align_to_axes(variance, data, axis) + epsilon)
    normalised = (require_float(data) - _align_to_axes(mean, data, axis)) / standard_deviation
    updated = (old + momentum * (new - old) for old, new in zip(moving, statistics, strict=True))
    return [_apply_affine(normalised, gamma, beta, axis, center, scale), *updated]


@table.add("nn.attention", Rounding.RELATIVE, lambda a: a["key"].shape[1] + a["key"].shape[3])
def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    scale: float | None = None,
    causal_mask: str | None = None,
    window_size: int | None = None,
) -> Any:
    """Compute grouped-query attention. Each operand is (batch, sequence, head, feature)."""
    if key.shape[:3] != value.shape[:3] or query.shape[0] != key.shape[0]:
        raise ValueError("key and value need the query's batch, and the same length and heads")
    key, value = (x.repeat(query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    scores = query.transpose(0, 2, 1, 3) @ key.transpose(0, 2, 3, 1)
    scores = scores * (query.shape[3] ** -0.5 if scale is None else scale)
    scores = scores if bias is None else scores + bias
    if causal_mask:
        offsets = {"TopLeft": 0, "BottomRight": key.shape[1] - query.shape[1]}
        offset = get_option("causal_mask", causal_mask, offsets)
        distance = np.subtract.outer(range(query.shape[1]), range(key.shape[1])) + offset
        scores = np.where((distance >= 0) & (distance < (window_size or math.inf)), scores, -np.inf)
    return (softmax(scores) @ value.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)


@table.add("nn.nll_loss", Rounding.RELATIVE, lambda arguments: arguments["targets"].size)
def nll_loss(
    predictions: Array,
    targets: Array,
    weights: Array | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Any:
    is_counted, axis = targets != ignore_index, min(predictions.ndim - 1, 1)
    classes = np.where(is_counted, targets, 0)
    selected = np.take_along_axis(predictions, np.expand_dims(classes, axis), axis).squeeze(axis)
    sample_weights = is_counted * (1.0 if weights is None else weights[classes])
    losses = -selected * sample_weights
    loss = summation.compute_sum(np.asarray(losses))
    results = {
        "none": losses,
        "sum": loss,
        "mean": loss / summation.compute_sum(np.asarray(sample_weights)),
    }
    return get_option("reduction", reduction, results)
