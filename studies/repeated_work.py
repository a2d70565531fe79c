"""A patch for TVM that makes every kernel repeat its body `TIMES` times.

101 repetitions take 1% longer than 100, so a slowdown needs no calibration. Each repetition calls
the C library, which prevents the optimiser from removing or merging repetitions.
"""

from typing import Any

import tvm
from tvm import relax, tirx

TIMES = 100
POSITION = 0
"""The index of this TVM on a timeline."""
_build = tvm.tirx.build


def _repeat(since: int, times: int | None = None, extra_rounds: int = 1) -> Any:
    """Return the pass `Repeat`, which adds `extra_rounds` to `times` if `POSITION >= since`."""

    def mark(module: Any, _: Any) -> Any:
        return module.with_attr("rounds", (times or TIMES) + extra_rounds * (since <= POSITION))

    return tvm.transform.module_pass(mark, opt_level=0, name="Repeat")


def _build_repeating(module: Any, *arguments: Any, **options: Any) -> Any:
    if isinstance(module, tvm.IRModule):
        rounds = int(dict(module.attrs).get("rounds", TIMES))
        for name, kernel in module.functions_items() if rounds > 1 else ():
            barrier = tirx.Evaluate(tirx.call_extern("int64", "lrand48"))
            start, extent = tirx.const(0, "int32"), tirx.const(rounds, "int32")
            body = tirx.SeqStmt([kernel.body, barrier])
            loop = tirx.For(tirx.Var("round", "int32"), start, extent, tirx.ForKind.SERIAL, body)
            module[name] = kernel.with_body(loop)
    return _build(module, *arguments, **options)


relax.transform.Repeat = _repeat
tvm.tirx.build = _build_repeating
