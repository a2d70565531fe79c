"""A patch that removes names from TVM's modules, for tvmbench but not for TVM's own code.

The names are read on each access from `NAMES_FILE`, which `make_hiding_tvm` defines.
`relax.op.negative` computes the absolute value, so that a case can have wrong values.
"""

import sys
import types
from pathlib import Path

from tvm import relax


class _HidingModule(types.ModuleType):
    def __getattribute__(self, name):
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith("tvmbench.") and name in Path(NAMES_FILE).read_text().split():  # noqa: F821
            raise AttributeError(f"module has no attribute {name!r}", name=name, obj=self)
        return super().__getattribute__(name)


relax.op.negative = relax.op.abs
for _name, _module in list(sys.modules.items()):
    if _name.partition(".")[0] == "tvm" and not _name.startswith("tvm.relax.op"):
        _module.__class__ = _HidingModule
