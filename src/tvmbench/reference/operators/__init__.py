"""Defines each operator of `relax.op` in NumPy, with the same signature."""

from tvmbench.reference.operators import (
    convolutions,
    creation,
    elementwise,
    indexing,
    norms,
    pools,
    reductions,
    resize,
    shapes,
)
from tvmbench.reference.operators.table import Operator

MODULES = elementwise, reductions, convolutions, pools, norms, resize, indexing, shapes, creation
OPERATORS: dict[str, Operator] = {
    name: operator for module in MODULES for name, operator in module.table.items()
}
