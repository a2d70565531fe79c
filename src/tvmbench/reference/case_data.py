"""Generates a case's random data so that every operand is within its operator's domain.

Tensors use the default distribution where possible. If an operand is outside its operator's domain,
other distributions are tried for the tensors that it depends on.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tvmbench.model.case import Case
from tvmbench.model.errors import InvalidCase
from tvmbench.model.graph import BIND, Call, Graph, find_references
from tvmbench.reference.data import make_data
from tvmbench.reference.evaluate import evaluate_steps
from tvmbench.reference.operators import OPERATORS
from tvmbench.reference.operators.domains import (
    DOMAINS,
    RESULT_DTYPE,
    Distribution,
    Domain,
    make_uniform,
)
from tvmbench.reference.operators.table import Array, Operator

Distributions = Mapping[str, Distribution]
_SMALL, _LARGE = make_uniform(0.001, 0.02), make_uniform(2, 4)
_ALTERNATIVES = (
    make_uniform(0.1, 0.9),
    _LARGE,
    make_uniform(-0.05, 0.05),
    _SMALL,
    make_uniform(-4, -0.1),
)
_MAX_CANDIDATES = 24
_distribution_cache: dict[str, Distributions] = {}


class _DomainViolation(Exception):
    def __init__(self, step: int, domain: Domain) -> None:
        self.step, self.domain = step, domain


def make_case_data(case: Case) -> dict[str, Array]:
    return _make_tensors(case, choose_distributions(case))


def _make_tensors(case: Case, distributions: Distributions) -> dict[str, Array]:
    return {
        tensor.name: make_data(tensor, distributions.get(tensor.name)) for tensor in case.tensors
    }


def has_explicit_values(case: Case) -> bool:
    """Return whether `case` lists the values of every tensor."""
    return all(tensor.values is not None for tensor in case.tensors)


def choose_distributions(case: Case) -> Distributions:
    """Choose a distribution for each tensor whose default data would leave an operator's domain."""
    if not any(_find_default_sources(case, call) for call in case.graph.steps.values()):
        return {}
    if (digest := case.compute_digest()) not in _distribution_cache:
        _distribution_cache[digest] = _search_distributions(case)
    return _distribution_cache[digest]


def _find_default_sources(case: Case, call: Call) -> list[str]:
    """Return the tensors with default data that the restricted operand of `call` depends on."""
    if call.op not in DOMAINS:
        return []
    arguments = OPERATORS[call.op].signature.bind(*call.args, **call.kwargs).arguments
    needed = {ref.name for ref in find_references(arguments.get(DOMAINS[call.op][0]))}
    for name, step in reversed(list(case.graph.steps.items())):
        if name in needed:
            needed.update(ref.name for ref in find_references(step))
    return [tensor.name for tensor in case.tensors if tensor.name in needed and tensor.is_default]


def _search_distributions(case: Case) -> Distributions:
    calls = list(case.graph.steps.values())
    checked_steps = {step for step, call in enumerate(calls) if _find_default_sources(case, call)}
    distributions: Distributions = {}
    violation = _find_first_violation(case, distributions, checked_steps)
    while violation:
        candidates = _iter_candidates(
            _find_default_sources(case, calls[violation.step]), violation.domain
        )
        for changes in itertools.islice(candidates, _MAX_CANDIDATES):
            next_violation = _find_first_violation(
                case, {**distributions, **changes}, checked_steps
            )
            if not next_violation or next_violation.step > violation.step:
                distributions, violation = {**distributions, **changes}, next_violation
                break
        else:  # no candidate is valid, so the reference will raise or produce NaN
            checked_steps.remove(violation.step)
            violation = _find_first_violation(case, distributions, checked_steps)
    return distributions


def _iter_candidates(names: list[str], domain: Domain) -> Iterator[Distributions]:
    for distribution in (domain.distribution, *_ALTERNATIVES):
        yield dict.fromkeys(names, distribution)
    if len(names) > 1:  # as in log(a - b)
        for name in names:
            yield {**dict.fromkeys(names, _SMALL), name: _LARGE}
            yield {name: domain.distribution}


def _find_first_violation(
    case: Case, distributions: Distributions, checked_steps: set[int]
) -> _DomainViolation | None:
    steps = dict(itertools.islice(case.graph.steps.items(), max(checked_steps, default=-1) + 1))
    calls = ((step, call) for step, call in enumerate(steps.values()) if call.op != BIND)

    def check_domain(operator: Operator, arguments: dict[str, Any], dtype: str) -> Any:
        step, call = next(calls)
        if step in checked_steps:
            name, get_domain = DOMAINS[call.op]
            operands = arguments[name] if isinstance(arguments[name], list) else [arguments[name]]
            domain = get_domain({**arguments, RESULT_DTYPE: dtype})
            if domain and not all(np.all(domain.contains(operand)) for operand in operands):
                raise _DomainViolation(step, domain)
        return operator.function(**arguments)

    try:
        data = _make_tensors(case, distributions)
        evaluate_steps(replace(case, graph=Graph(steps, ())), data, check_domain, np.float32)
    except _DomainViolation as violation:
        return violation
    except InvalidCase:  # validate_case reports it
        pass
    return None
