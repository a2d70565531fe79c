"""The keys that a case's table may have, and the types of their values."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tvmbench.model.errors import InvalidCase, format_unknown_name

MAX_ROWS = 1000
type OneOrMore[T] = Annotated[list[T], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]


class _StrictTable(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid")


class TensorTable(_StrictTable):
    """The declaration of an input or a weight. A bare string is short for its `type`."""

    type: str
    values: list[bool | int | float] | None = None
    range: Annotated[list[int | float], Field(min_length=2, max_length=2)] | None = None
    file: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_type(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value


class KnownTable(_StrictTable):
    """A `known` row. Each extra key filters on a variant axis or a parameter."""

    model_config = ConfigDict(extra="allow")
    fails: Annotated[OneOrMore[str], Field(min_length=1)]
    seen: dict[str, Any] = {}
    tvm: OneOrMore[str] = []
    why: str = ""
    strict: bool = True


class ContextTable(_StrictTable):
    """The arguments of a PassContext, apart from its `config`."""

    opt_level: int | None = None
    required_pass: list[str] | None = None
    disabled_pass: list[str] | None = None


class ToleranceTable(_StrictTable):
    """An element passes if `|actual - expected| <= atol + rtol * |expected|`."""

    rtol: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    atol: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0


class CaseTable(_StrictTable):
    inputs: dict[str, TensorTable]
    graph: str = ""
    model: str | None = None
    frontend: dict[str, Any] = {}
    module: str | None = None
    reference: str | None = None
    tolerance: ToleranceTable | None = None
    pipeline: str | None = None
    target: dict[str, Any] | None = None
    context: ContextTable = ContextTable()
    attrs: dict[str, Any] = {}
    weights: dict[str, TensorTable] = {}
    params: Annotated[OneOrMore[dict[str, Any]], Field(min_length=1, max_length=MAX_ROWS)] = [{}]
    dynamic: OneOrMore[str] = []
    passes: OneOrMore[str] = []
    config: dict[str, Any] = {}
    only: dict[str, Any] = {}
    expect: OneOrMore[dict[str, Any]] = []
    known: OneOrMore[KnownTable] = []
    fail_on: OneOrMore[str] | None = None
    fail_above: Annotated[float, Field(ge=0)] | None = None
    about: str = ""
    source: str = ""
    tags: OneOrMore[str] = []


def validate_table(table: Any) -> CaseTable:
    if not isinstance(table, dict):
        raise InvalidCase("a case is a table: put its keys under a heading such as [my_case]")
    try:
        valid = CaseTable.model_validate(table)
        if "graph" not in table and not (valid.model or valid.module):
            raise InvalidCase("one of 'graph', 'model' and 'module' is required", "graph")
        if valid.tolerance and not valid.tolerance.model_fields_set:
            raise InvalidCase("'tolerance' needs 'rtol', 'atol' or both", "tolerance")
        return valid
    except ValidationError as invalid:
        # A misspelt key causes both an extra-key and a missing-key error. Report the former.
        error = min(invalid.errors(), key=lambda e: e["type"] != "extra_forbidden")
    keys = [key for key in error["loc"] if key not in ("bool", "int", "float")]
    name = ".".join(key for key in keys if isinstance(key, str))
    if error["type"] == "extra_forbidden":
        tables: list[type[BaseModel]] = [CaseTable, ContextTable, TensorTable]
        is_tolerance = len(keys) == 2 and keys[0] == "tolerance"
        fields = (ToleranceTable if is_tolerance else tables[len(keys) - 1]).model_fields
        raise InvalidCase(format_unknown_name("key", str(keys[-1]), fields), *keys)
    messages = {
        "missing": "is missing",
        "model_type": "should be a table" + (" or a type" if len(keys) == 2 else ""),
        "dict_type": "should be a table",
        "bool_type": "should be true or false" if name.endswith("strict") else "should be numbers",
    }
    problem = messages.get(error["type"], error["msg"].removeprefix("Input ").removeprefix("List "))
    raise InvalidCase(f"{name!r} {problem}", *keys)
