"""Time the cases in STUDY_CASES, in each variant that this machine can run."""

import functools
import os
from collections.abc import Callable
from typing import Any

from studies.ordinary import compile_variant, make_callable
from tvmbench.case.load import load_cases
from tvmbench.machine.description import count_cores
from tvmbench.model.variant import select_variants

_CASES = {c.id: c for c in load_cases() if c.id in os.environ["STUDY_CASES"].split(os.pathsep)}
_VARIANTS = {
    variant.id: variant for variant in select_variants() if variant.threads <= count_cores()
}


def _build_callable(case: str, variant: str) -> Callable[[], Any]:
    subject = _CASES[case], _VARIANTS[variant]
    return make_callable(compile_variant(*subject), *subject)


class Default:
    params = (list(_CASES), list(_VARIANTS))
    _make = staticmethod(_build_callable)

    def setup(self, case: str, variant: str) -> None:
        self.call = self._make(case, variant)

    def time_call(self, case: str, variant: str) -> None:
        self.call()


class Cached(Default):
    _make = staticmethod(functools.cache(_build_callable))
