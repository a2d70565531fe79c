"""Loops that are marked for vectorising, in forms that TVM's main branch leaves scalar."""

from tvm import s_tir, te


def build_register_tile(size):
    """A matrix product whose tile of 4x32 sums lies in a temporary."""
    a, b = te.placeholder((size, size), name="a"), te.placeholder((size, size), name="b")
    k = te.reduce_axis((0, size), "k")
    product = te.compute((size, size), lambda i, j: te.sum(a[i, k] * b[k, j], k), "product")
    schedule = s_tir.Schedule(te.create_prim_func([a, b, product]))
    store = schedule.cache_write("product", 0, "global")
    rows, columns, terms = schedule.get_loops("product")
    row_tiles, row = schedule.split(rows, [None, 4])
    column_tiles, vectors, lane = schedule.split(columns, [None, 4, 8])
    schedule.reorder(row_tiles, column_tiles, terms, row, vectors, lane)
    schedule.reverse_compute_at(store, column_tiles)
    schedule.unroll(row)
    schedule.unroll(vectors)
    schedule.vectorize(lane)
    schedule.decompose_reduction("product", terms)
    return schedule


def build_guarded_rows(size):
    """A sum of neighbouring rows, whose guard is the same in every lane."""
    x = te.placeholder((size, 16), name="x")

    def add_neighbours(i, j):
        above = te.if_then_else(i > 0, x[i - 1, j], 0.0)
        return above + te.if_then_else(i < size - 1, x[i + 1, j], 0.0)

    y = te.compute(x.shape, add_neighbours, "y")
    schedule = s_tir.Schedule(te.create_prim_func([x, y]))
    schedule.vectorize(schedule.get_loops("y")[1])
    return schedule
