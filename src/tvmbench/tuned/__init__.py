"""The `tuned` schedule: Relax passes that can be applied to any IRModule."""

from typing import Any

from tvmbench.model.tuned_marks import before_tensorize, rewrites_of, rule_of
from tvmbench.model.tuning_choices import tuning
from tvmbench.tuned.core.rewriting import make_weight_folding_pass
from tvmbench.tuned.rewrites.activations import LayerNormByRows, VectorActivations
from tvmbench.tuned.rewrites.blocking import BlockChannels
from tvmbench.tuned.rewrites.extern import ExternGemv
from tvmbench.tuned.rewrites.gradients import DepthwiseGradients
from tvmbench.tuned.rewrites.hwnc import TensorCoreHwnc
from tvmbench.tuned.rewrites.products import PackMatmul, PointwiseConv2d
from tvmbench.tuned.rewrites.sliding_windows import SlideAlongRows
from tvmbench.tuned.rewrites.softmax import VectorSoftmax
from tvmbench.tuned.rewrites.views import MergeReshapes, ReshapeToView
from tvmbench.tuned.rewrites.winograd import WinogradConv2d
from tvmbench.tuned.rules.kernels import ScheduleKernels
from tvmbench.tvm_api.pass_lists import bind_passes, build_default_pipeline

__all__ = [
    "BlockChannels",
    "DepthwiseGradients",
    "ExternGemv",
    "LayerNormByRows",
    "MergeReshapes",
    "PackMatmul",
    "PointwiseConv2d",
    "ReshapeToView",
    "ScheduleKernels",
    "SlideAlongRows",
    "TensorCoreHwnc",
    "VectorActivations",
    "VectorSoftmax",
    "WinogradConv2d",
    "after_fusion",
    "before_legalization",
    "before_tensorize",
    "get_pipeline",
    "rewrites_of",
    "rule_of",
    "tuning",
]


def before_legalization(target: Any = None) -> list[Any]:
    """Return the graph rewrites. `target` defaults to the current target, then to the host CPU."""
    rewrites = [
        make_weight_folding_pass(),
        PointwiseConv2d(),
        WinogradConv2d(),
        TensorCoreHwnc(),
        BlockChannels(),
        SlideAlongRows(),
        DepthwiseGradients(),
        PackMatmul(),
        VectorSoftmax(),
        VectorActivations(),
        LayerNormByRows(),
        MergeReshapes(),
    ]
    return bind_passes(rewrites, target)


def after_fusion(threads: int = 0, target: Any = None) -> list[Any]:
    """Return the passes that run after fusion. `target` is as in `before_legalization`."""
    return bind_passes([ReshapeToView(), ScheduleKernels(threads)], target)


def get_pipeline(target: Any, fusion: bool = True, threads: int = 0) -> Any:
    """Return the pipeline for `tvm.compile(module, target, relax_pipeline=...)`.

    `threads` is the number of threads per CUDA block.
    """
    return build_default_pipeline(
        target, before_legalization(target), after_fusion(threads, target), fusion
    )
