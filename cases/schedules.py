"""One schedule for each common primitive. No tile divides the sizes, so every edge is met."""

from tvm import s_tir, te

ROWS, COLUMNS, TERMS = 37, 50, 29


def _product():
    """A matrix product in the block `sums`, with a ReLU after it."""
    a, b = te.placeholder((ROWS, TERMS), name="a"), te.placeholder((TERMS, COLUMNS), name="b")
    k = te.reduce_axis((0, TERMS), "k")
    sums = te.compute((ROWS, COLUMNS), lambda i, j: te.sum(a[i, k] * b[k, j], k), "sums")
    relu = te.compute(sums.shape, lambda i, j: te.max(sums[i, j], 0.0), "relu")
    return s_tir.Schedule(te.create_prim_func([a, b, relu]))


def _stencil():
    """The block `scaled`, whose neighbouring rows are added up in the block `sums`."""
    a, b = te.placeholder((ROWS, TERMS), name="a"), te.placeholder((TERMS, COLUMNS), name="b")
    scaled = te.compute(a.shape, lambda i, j: a[i, j] * b[j, i], "scaled")
    sums = te.compute(
        (ROWS - 2, TERMS), lambda i, j: scaled[i, j] + scaled[i + 1, j] + scaled[i + 2, j], "sums"
    )
    return s_tir.Schedule(te.create_prim_func([a, b, sums]))


def split(schedule, i, j, k):
    schedule.split(i, [None, 8])
    schedule.split(k, [3, None])


def fuse(schedule, i, j, k):
    schedule.split(schedule.fuse(i, j), [None, 16])


def reorder(schedule, i, j, k):
    outer, inner = schedule.split(j, [None, 16])
    schedule.reorder(outer, k, i, inner)


def parallel(schedule, i, j, k):
    schedule.parallel(i)


def vectorize(schedule, i, j, k):
    schedule.reorder(k, j)
    schedule.vectorize(schedule.split(j, [None, 10])[1])


def unroll(schedule, i, j, k):
    schedule.unroll(schedule.split(k, [None, 4])[1])


def cache_read(schedule, i, j, k):
    outer, _ = schedule.split(j, [None, 16])
    schedule.compute_at(schedule.cache_read("sums", 1, "global"), outer)


def cache_write(schedule, i, j, k):
    outer, _ = schedule.split(i, [None, 8])
    schedule.reverse_compute_at(schedule.cache_write("sums", 0, "global"), outer)


def reverse_compute_at(schedule, i, j, k):
    schedule.reverse_compute_at(schedule.get_sblock("relu"), schedule.split(j, [None, 16])[0])


def reverse_compute_inline(schedule, i, j, k):
    schedule.cache_write("sums", 0, "global")
    schedule.reverse_compute_inline("relu")


def decompose_reduction(schedule, i, j, k):
    schedule.reorder(k, j)
    schedule.decompose_reduction("sums", k)


def rfactor(schedule, i, j, k):
    schedule.rfactor(schedule.split(k, [None, 4])[1], 0)


def transform_layout(schedule, i, j, k):
    schedule.transform_layout(
        "sums", ("write", 0), lambda row, column: (column // 10, row, column % 10)
    )


def pad_einsum(schedule, i, j, k):
    schedule.pad_einsum("sums", [8, 16, 4])


def blockize(schedule, i, j, k):
    schedule.blockize(schedule.split(j, [None, 10])[1])


def compute_at(schedule, i, j):
    schedule.compute_at(schedule.get_sblock("scaled"), schedule.split(i, [None, 8])[0])


def compute_inline(schedule, i, j):
    schedule.compute_inline("scaled")


def rolling_buffer(schedule, i, j):
    schedule.compute_at(schedule.get_sblock("scaled"), schedule.split(i, [None, 5])[0])
    schedule.rolling_buffer("scaled", 0)


def scheduled(primitive):
    steps = globals()[primitive]
    schedule = _stencil() if steps in (compute_at, compute_inline, rolling_buffer) else _product()
    steps(schedule, *schedule.get_loops(schedule.get_sblock("sums")))
    return schedule
