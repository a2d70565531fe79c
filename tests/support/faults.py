"""A patch for TVM that adds fault-injection passes to `relax.transform`.

`Plant(name)` legalises `nn.relu`, `nn.pad` and `sum` with the function `inject_<name>` below.
`Break(name)` calls `inject_<name>` to patch the compiler. Tests name these passes in `passes`.
"""

import ctypes
import functools
import itertools
import os
import resource
import signal
import time
from pathlib import Path

import tvm
from tvm import relax, te, tirx


def _compute_relu(x, index):
    return te.max(x[index], 0.0)


def _build_extern(x, build_body):
    """Return a kernel whose statement is `build_body(input_buffer, output_buffer)`."""
    return te.extern(x.shape, [x], lambda ins, outs: build_body(ins[0], outs[0]), dtype="float32")


def _emit_memset(pointer, count):
    return tirx.Evaluate(
        tirx.call_extern("int32", "memset", pointer, 0, tirx.const(count, "int64"))
    )


def inject_one_wrong_element(x):
    def compute_element(i, j):
        return _compute_relu(x, (i, j)) * tirx.Select(tirx.all(i == 1, j == 2), 1.0005, 1.0)

    return te.compute(x.shape, compute_element)


def inject_swapped_axes(x):
    return te.compute(x.shape, lambda i, j: _compute_relu(x, (j, i)))


def inject_padding_off_by_one(x):
    return tvm.topi.nn.pad(x, [1, 0], [1, 2])


def inject_never_written(x):
    return _build_extern(x, lambda source, result: tirx.Evaluate(0))


def inject_reads_past_the_end(x):
    return te.compute(x.shape, lambda i, j: _compute_relu(x, (i, j + 1)))


def inject_reads_where_the_data_says(x):
    """Read out of bounds at a data-dependent index, which only a guard page can detect."""

    def compute_element(i, j):
        row = te.min(te.abs(x[i, j]) * 1000.0, int(x.shape[0]) + 2.0)
        return _compute_relu(x, (row.astype("int64"), j))

    return te.compute(x.shape, compute_element)


def inject_extern_writes_past_the_end(x):
    return _build_extern(
        x, lambda _, result: _emit_memset(result.data, 4 * int(x.shape[0] * x.shape[1]) + 4)
    )


def _build_loop(x, build_body, kind=tirx.ForKind.SERIAL):
    i = tirx.Var("i", "int64")
    return tirx.For(i, tirx.const(0, "int64"), x.shape[0], kind, build_body(i))


def inject_reads_then_writes_past_the_end(x):
    def build_body(source, result):
        def copy_next(i):
            stores = [tirx.BufferStore(result, source[i + 1], [index]) for index in (i, i + 1)]
            return tirx.SeqStmt(stores)

        return _build_loop(x, copy_next)

    return _build_extern(x, build_body)


def inject_overwrites_its_operand(x):
    """Compute the correct result for the vector `x`, and then set `x` to zero."""

    def build_iteration(source, result, i):
        store = tirx.BufferStore(result, te.max(source[i], 0.0), [i])
        return tirx.SeqStmt([store, tirx.BufferStore(source, tirx.const(0, "float32"), [i])])

    return _build_extern(
        x, lambda *buffers: _build_loop(x, functools.partial(build_iteration, *buffers))
    )


def inject_extern_overwrites_its_operand(x):
    def build_body(source, result):
        correct = _build_loop(x, lambda i: tirx.BufferStore(result, te.max(source[i], 0.0), [i]))
        return tirx.SeqStmt([correct, _emit_memset(source.data, 4)])

    return _build_extern(x, build_body)


def _build_run_dependent(x, is_faulty_run):
    """Return a ReLU kernel that adds 1 if `is_faulty_run(run)`, where `run` counts from 1."""
    runs = itertools.count(1)

    @tvm.register_global_func("planted.count", override=True)
    def run_kernel(source, result):
        result.copyfrom(source.numpy().clip(0) + is_faulty_run(next(runs)))

    return _build_extern(
        x, lambda source, result: tirx.call_packed("planted.count", source, result)
    )


def inject_wrong_from_its_second_run(x):
    return _build_run_dependent(x, lambda run: run >= 2)


def inject_wrong_in_its_first_run_only(x):
    return _build_run_dependent(x, lambda run: run == 1)


def inject_wrong_from_its_third_run(x):
    return _build_run_dependent(x, lambda run: run >= 3)


def inject_racy_sum(x):
    def build_body(source, result):
        def add(i):
            return tirx.BufferStore(result, result[0] + source[i], [0])

        reset = tirx.BufferStore(result, tirx.const(0, "float32"), [0])
        return tirx.SeqStmt([reset, _build_loop(x, add, tirx.ForKind.PARALLEL)])

    return te.extern([1], [x], lambda ins, outs: build_body(ins[0], outs[0]), dtype="float32")


def inject_reads_its_neighbours_result(x):
    """Create a data race that changes no value, because the racing read is never negative."""

    def build_body(source, result):
        def build_iteration(i):
            previous = tirx.if_then_else(i > 0, te.min(result[i - 1], 0.0), 0.0)
            return tirx.BufferStore(result, te.max(source[i], previous), [i])

        return _build_loop(x, build_iteration, tirx.ForKind.PARALLEL)

    return _build_extern(x, build_body)


def inject_doubled(x):
    return te.compute(x.shape, lambda *i: 2 * _compute_relu(x, i))


def inject_tripled(x):
    return te.compute(x.shape, lambda *i: 3 * _compute_relu(x, i))


def inject_segfault(x):
    invalid_pointer = tirx.reinterpret("handle", tirx.const(64, "uint64"))
    return _build_extern(x, lambda source, result: _emit_memset(invalid_pointer, 64))


def inject_endless_loop(x):
    def build_loop(source, result):
        return tirx.While(source[0, 0] > 0.0, tirx.BufferStore(result, source[0, 1], [0, 0]))

    return _build_extern(x, build_loop)


def inject_compiler_raises(x):
    raise RuntimeError("planted in the compiler")


def inject_compiler_crashes(x):
    ctypes.string_at(64)


def inject_compiler_hangs(x):
    time.sleep(600)


def inject_compiler_is_killed(x):
    os.kill(os.getpid(), signal.SIGKILL)


def inject_compiler_runs_out_of_memory(x):
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**28, mapped + 2**28))
    tvm.runtime.empty([2**30], "int8")


def inject_compiler_asks_for_a_petabyte(x):
    tvm.runtime.empty([2**50], "int8")


def inject_waits_for_a_file(x):
    while Path(os.environ["HOLD_UP"]).exists():
        time.sleep(0.05)
    return tvm.topi.nn.relu(x)


def inject_no_barriers():
    tvm.s_tir.transform.ThreadSync = lambda scope: tvm.transform.Sequential([])


def inject_no_guards():
    split = tvm.s_tir.Schedule.split
    tvm.s_tir.Schedule.split = functools.partialmethod(split, disable_predication=True)


def inject_refuses_to_vectorize():
    original = tvm.s_tir.Schedule.vectorize
    tvm.s_tir.Schedule.vectorize = lambda self, loop: original(self, self.get_sblock("nowhere"))


def inject_too_many_threads():
    """Make every loop split use an inner extent of 2,048, which exceeds CUDA's thread limit."""
    original = tvm.s_tir.Schedule.split
    tvm.s_tir.Schedule.split = lambda self, loop, factors: original(self, loop, [None, 2048])


def inject_bad_cuda_text():
    def replace_thread_index(text, *_):
        return str(text).replace("threadIdx.x", "threadIdx.w")

    tvm.register_global_func("tvm_callback_cuda_postproc", replace_thread_index, override=True)


def _patch_compiler(name):
    """Patch the compiler with `inject_<name>` for the rest of this build."""
    globals()[f"inject_{name}"]()
    return tvm.transform.Sequential([])


def _plant_fault(name):
    def legalize(builder, call):
        if name == "innocent_copy":
            correct = builder.emit_te(tvm.topi.nn.relu, call.args[0])
            attributes = {"primfunc_name_hint": "fused_conv2d", "primfunc_attrs": {"op_pattern": 8}}
            return builder.call_te(lambda t: te.compute(t.shape, t, "conv"), correct, **attributes)
        inject_fault = globals()[f"inject_{name}"]
        return builder.call_te(inject_fault, call.args[0], primfunc_name_hint="planted")

    operators = "relax.nn.relu", "relax.nn.pad", "relax.sum"
    return relax.transform.LegalizeOps(dict.fromkeys(operators, legalize))


def _scale_results(operator, factor):
    """Return a pass that multiplies every result of `operator` by `factor`."""
    original = tvm.ir.Op.get(f"relax.{operator}").get_attr("FLegalize")

    def legalize(builder, call):
        def scale(x):
            return te.compute(x.shape, lambda *i: x[i] * tirx.const(factor, x.dtype))

        return builder.call_te(scale, builder.emit(original(builder, call)))

    return relax.transform.LegalizeOps({f"relax.{operator}": legalize})


def _add_into_weight():
    """Return a pass whose `add` is correct, but also writes the sum to its second operand."""

    def build_body(ins, outs):
        def build_iteration(i):
            stores = (outs[0], ins[0][i] + ins[1][i]), (ins[1], outs[0][i])
            return tirx.SeqStmt([tirx.BufferStore(into, value, [i]) for into, value in stores])

        return _build_loop(outs[0], build_iteration)

    def legalize(builder, call):
        return builder.call_te(lambda *x: te.extern(x[0].shape, list(x), build_body), *call.args)

    return relax.transform.LegalizeOps({"relax.add": legalize})


relax.transform.Plant = _plant_fault
relax.transform.Break = _patch_compiler
relax.transform.Scale = _scale_results
relax.transform.AddIntoWeight = _add_into_weight
