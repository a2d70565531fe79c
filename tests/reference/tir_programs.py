"""TIR functions for test_tir_interpreter.py. As a script, it pickles their translations."""

import pickle
import sys
from pathlib import Path

import tvm
from tvm import te, topi
from tvm.script import tirx as T

from tvmbench.tvm_api.tir_translation import TirTranslator


@T.prim_func(s_tir=True)
def divide(a: T.Buffer((64,), "int32"), b: T.Buffer((64,), "int32"), y: T.Buffer((4, 64), "int32")):
    for i in range(64):
        y[0, i] = T.floordiv(a[i], b[i])
        y[1, i] = T.floormod(a[i], b[i])
        y[2, i] = T.truncdiv(a[i], b[i])
        y[3, i] = T.truncmod(a[i], b[i])


@T.prim_func(s_tir=True)
def wrap_around(a: T.Buffer((64,), "int8"), y: T.Buffer((3, 64), "int64")):
    for i in range(64):
        y[0, i] = T.Cast("int64", a[i] * a[i])
        y[1, i] = T.Cast("int64", T.Cast("uint16", a[i]))
        y[2, i] = T.Cast("int64", T.Cast("int32", a[i]) * 123456789)


@T.prim_func(s_tir=True)
def count_bits(a: T.Buffer((64,), "int32"), y: T.Buffer((4, 64), "int32")):
    for i in range(64):
        y[0, i] = T.popcount(a[i])
        y[1, i] = T.clz(a[i])
        y[2, i] = (a[i] >> 3) ^ ~(a[i] << 29)
        y[3, i] = T.Select(i < 32, a[i] >> i, a[i] >> (i - 32))


@T.prim_func(s_tir=True)
def round_floats(a: T.Buffer((64,), "float32"), y: T.Buffer((5, 64), "float32")):
    for i in range(64):
        y[0, i] = T.round(a[i])
        y[1, i] = T.Cast("float32", T.Cast("int32", a[i]))
        y[2, i] = T.Cast("float32", T.Cast("bfloat16", a[i] + T.float32(100)))
        y[3, i] = T.Cast("float32", T.Cast("float16", a[i]) + T.float16(2048))
        y[4, i] = T.reinterpret("float32", T.reinterpret("int32", a[i]) & 0x7FFFFFFF)


@T.prim_func(s_tir=True)
def shift_lazily(a: T.Buffer((64,), "int32"), y: T.Buffer((64,), "int32")):
    for i in range(64):
        y[i] = T.if_then_else(i < 63 and a[i + 1] != 0, 1000 // a[i + 1], -1)


@T.prim_func(s_tir=True)
def shift_eagerly(a: T.Buffer((64,), "int32"), y: T.Buffer((64,), "int32")):
    for i in range(64):
        y[i] = T.Select(i < 63, a[i + 1], -1)


@T.prim_func(s_tir=True)
def overrun_row(a: T.Buffer((8, 8), "int32"), y: T.Buffer((7, 8), "int32")):
    for i, j in T.grid(7, 8):
        y[i, j] = a[i, j + 1]


@T.prim_func(s_tir=True)
def read_temporary(a: T.Buffer((64,), "int32"), y: T.Buffer((64,), "int32")):
    t = T.alloc_buffer((64,), "int32")
    for i in range(63):
        t[i] = a[i]
    for i in range(64):
        y[i] = t[i]


@T.prim_func(s_tir=True)
def skip_element(a: T.Buffer((64,), "int32"), y: T.Buffer((64,), "int32")):
    for i in range(1, 64):
        y[i] = a[i]


@T.prim_func(s_tir=True)
def scan_rows(a: T.Buffer((8, 8), "int32"), y: T.Buffer((8, 8), "int32")):
    for i in range(8):
        y[i, 0] = a[i, 0]
        for j in range(1, 8):
            y[i, j] = y[i, j - 1] + a[i, j]


@T.prim_func(s_tir=True)
def reverse_in_place(a: T.Buffer((64,), "int32")):
    for i in range(64):
        a[i] = a[63 - i]


@T.prim_func(s_tir=True)
def count_values(a: T.Buffer((64,), "int32"), y: T.Buffer((2, 5), "int32")):
    for i, j in T.grid(2, 5):
        y[i, j] = 0
    for i in range(64):
        y[0, a[i] % 5] = y[0, a[i] % 5] + 1
    for i in range(64):
        y[1, a[i] % 5] = i


@T.prim_func(s_tir=True)
def count_digits(a: T.Buffer((64,), "int32"), y: T.Buffer((64,), "int32")):
    rest = T.alloc_buffer((1,), "int32")
    for i in range(64):
        rest[0] = T.abs(a[i])
        y[i] = 0
        while rest[0] > 0:
            rest[0] = rest[0] // 10
            y[i] = y[i] + 1


@T.prim_func(s_tir=True)
def find_positive(a: T.Buffer((8, 8), "int32"), y: T.Buffer((8,), "int32")):
    for i in range(8):
        y[i] = -1
        for j in range(8):
            if a[i, j] > 0:
                y[i] = j
                break


@T.prim_func(s_tir=True)
def sum_triangle(a: T.Buffer((8, 8), "int32"), y: T.Buffer((8,), "int32")):
    for i in range(8):
        y[i] = 0
        for j in range(i, 8):
            y[i] = y[i] + a[i, j]


@T.prim_func(s_tir=True)
def sum_tiles(a: T.Buffer((8, 8), "int32"), y: T.Buffer((8,), "int32")):
    for k0, i, k1 in T.grid(3, 8, 3):
        with T.sblock("sum"):
            T.where(k0 * 3 + k1 < 8)
            row = T.axis.spatial(8, i)
            k = T.axis.reduce(8, k0 * 3 + k1)
            with T.init():
                y[row] = 7
            y[row] = y[row] + a[row, k]


@T.prim_func(s_tir=True)
def restart_sum(a: T.Buffer((8, 8), "int32"), y: T.Buffer((8,), "int32")):
    for i, k in T.grid(8, 8):
        if k % 5 == 0:
            y[i] = 0
        y[i] = y[i] + a[i, k]


@T.prim_func(s_tir=True)
def transpose_tiles(a: T.Buffer((8, 8), "int32"), y: T.Buffer((8, 8), "int32")):
    for i, j in T.grid(2, 2):
        with T.sblock("tile"):
            u, v = T.axis.remap("SS", [i, j])
            source = T.match_buffer(a[u * 4 : u * 4 + 4, v * 4 : v * 4 + 4], (4, 4), "int32")
            target = T.match_buffer(y[v * 4 : v * 4 + 4, u * 4 : u * 4 + 4], (4, 4), "int32")
            for p, q in T.grid(4, 4):
                target[q, p] = source[p, q]


@T.prim_func(s_tir=True)
def permute_vectors(a: T.Buffer((8, 8), "int32"), y: T.Buffer((8, 4), "int32")):
    flat = T.decl_buffer((64,), "int32", data=a.data)
    for i in range(8):
        y[i, T.ramp(0, 1, 4)] = T.Shuffle(
            [flat[T.ramp(i * 8, 2, 4)], T.broadcast(i, 4)], [3, 0, 5, 1]
        )


@T.prim_func(s_tir=True)
def smooth_serially(a: T.Buffer((50_000_000,), "int8")):
    for i in range(1, 50_000_000):
        a[i] = a[i] ^ a[i - 1]


@T.prim_func(s_tir=True)
def call_external(a: T.Buffer((64,), "float32"), y: T.Buffer((64,), "float32")):
    for i in range(64):
        y[i] = T.call_pure_extern("float32", "cbrtf", a[i])


@T.prim_func(s_tir=True)
def multiply_with_accumulator(
    a: T.Buffer((512, 64), "float32"),
    b: T.Buffer((64, 512), "float32"),
    y: T.Buffer((512, 512), "float32"),
):
    total = T.alloc_buffer((1,), "float32")
    for i, j in T.grid(512, 512):
        total[0] = T.float32(0)
        for k in range(64):
            total[0] = total[0] + a[i, k] * b[k, j]
        y[i, j] = total[0]


def build_functions():
    m, n, k = (te.var(name, "int64") for name in "mnk")
    a, b, axis = te.placeholder((m, k)), te.placeholder((k, n)), te.reduce_axis((0, k))
    product = te.compute((m, n), lambda i, j: te.sum(a[i, axis] * b[axis, j], axis))
    image, weight = te.placeholder((1, 64, 56, 56)), te.placeholder((64, 64, 3, 3))
    halves, matrix = te.placeholder((4096,), "float16"), te.placeholder((8, 8), "int32")
    tensors = {
        "multiply": [a, b, product],
        "convolve": [image, weight, topi.nn.conv2d_nchw(image, weight, 1, 1, 1)],
        "sum_halves": [halves, topi.sum(halves)],
        "find_maximum": [matrix, topi.argmax(matrix, 1)],
    }
    functions = {name: te.create_prim_func(arguments) for name, arguments in tensors.items()}
    return functions | {k: v for k, v in globals().items() if isinstance(v, tvm.tirx.PrimFunc)}


if __name__ == "__main__":
    translations = {
        name: TirTranslator().translate_function(name, function)
        for name, function in build_functions().items()
    }
    Path(sys.argv[1]).write_bytes(pickle.dumps(translations))
