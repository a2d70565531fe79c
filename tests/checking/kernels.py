"""The functions that the cases in test_modules.py name."""

import numpy as np
import tvm
from tvm import relax, s_tir, te
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T


def build_matmul(n, tile=0):
    a, b, k = (
        te.placeholder((n, 12), name="a"),
        te.placeholder((12, 9), name="b"),
        te.reduce_axis((0, 12)),
    )
    function = te.create_prim_func(
        [a, b, te.compute((n, 9), lambda i, j: te.sum(a[i, k] * b[k, j], k), "c")]
    )
    if not tile:
        return function
    schedule = s_tir.Schedule(function)
    outer, _ = schedule.split(schedule.get_loops("c")[0], [None, tile])
    schedule.parallel(outer)
    return schedule.mod["main"]


def build_float16_matmul(n):
    schedule = s_tir.Schedule(build_matmul(n))
    schedule.cache_write("c", 0, "global")
    schedule.unsafe_set_dtype("c", 0, "float16")
    return schedule


def build_float16_matmul_on_schedule_copy(n):
    schedule = s_tir.Schedule(build_matmul(n))
    schedule.cache_write("c", 0, "global")
    copy = schedule.copy()
    copy.unsafe_set_dtype("c", 0, "float16")
    return copy


def compute_matmul(a, b):
    return a @ b


def compute_scaled_matmul(a, b):
    return a @ b * 1.001


def build_in_place_scale():
    @T.prim_func(s_tir=True)
    def scale(total: T.Buffer((1,), "float32"), x: T.Buffer((8,), "float32"), alpha: T.float32):
        total[0] = T.float32(0)
        for i in range(8):
            x[i] = x[i] * alpha
            total[0] = total[0] + x[i]

    return scale


def compute_in_place_scale(x):
    return (x * 2.5).sum(keepdims=True), x * 2.5


def build_accumulating_kernel():
    @T.prim_func(s_tir=True)
    def add(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
        for i in range(8):
            y[i] = y[i] + x[i]

    return add


def build_cache_update():
    @I.ir_module
    class Module:
        @T.prim_func(private=True, s_tir=True)
        def append(rows: T.Buffer((6, 4), "float32"), row: T.Buffer((4,), "float32")):
            for j in range(4):
                with T.sblock("append"):
                    column = T.axis.spatial(4, j)
                    rows[5, column] = row[column]

        @R.function
        def main(rows: R.Tensor((6, 4), "float32"), row: R.Tensor((4,), "float32")):
            with R.dataflow():
                full = R.call_tir_inplace(
                    Module.append, (rows, row), [0], R.Tensor((6, 4), "float32")
                )
                scores = R.matmul(full, row)
                R.output(full, scores)
            return full, scores

    return Module


def build_biased_exp(n):
    x, builder = relax.Var("x", relax.TensorType([n, 5], "float32")), relax.BlockBuilder()
    with builder.function("forward", [x]):
        with builder.dataflow():
            y = builder.emit_output(relax.op.exp(x) + relax.const(np.arange(5, dtype="float32")))
        builder.emit_func_output(y)
    return builder.get()


def build_branches():
    @R.function
    def main(x: R.Tensor((4,), "float32"), shape: R.Shape(["a", "b"]), flag: R.Tensor((), "bool")):
        if flag:  # noqa: SIM108  (TVMScript has no conditional expression for tensors)
            y = R.exp(x)
        else:
            y = R.sin(x)
        return y, shape

    return main


def build_with_missing_api():
    return tvm.no_such_package.build()


def apply_missing_pipeline(module):
    return relax.no_such_pipeline()(module)


def lower_without_fusion(module):
    return relax.transform.LegalizeOps()(module)


def lower_with_records(module, target):
    """Apply the default fusion, and then the schedules in the MetaSchedule database."""
    module = relax.get_pipeline("zero")(module)
    return relax.transform.MetaScheduleApplyDatabase("records")(module)


def write_records():
    """Record one schedule for the kernel of `exp(x)`, as tuning would."""
    from tvm.s_tir import meta_schedule

    x, builder = relax.Var("x", relax.TensorType([64, 32], "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.exp(x))
    target = tvm.target.Target({"kind": "llvm", "num-cores": 2})
    module = relax.get_pipeline("zero")(builder.get())
    (task,) = meta_schedule.relax_integration.extract_tasks(module, target)
    schedule = s_tir.Schedule(task.dispatched[0])
    schedule.parallel(schedule.get_loops("compute")[0])
    database = meta_schedule.database.JSONDatabase(work_dir="records")
    workload = database.commit_workload(task.dispatched[0])
    database.commit_tuning_record(
        meta_schedule.database.TuningRecord(schedule.trace, workload, [1e-6], target)
    )
