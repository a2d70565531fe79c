"""Writes and reads the files of `--json`. docs/commands.md describes their keys.

The files contain the dataclasses of `tvmbench.model`, with two differences: some nested objects
are flattened into their parent, and some derived values are added for other programs to read.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PlainSerializer,
    SerializerFunctionWrapHandler,
    SkipValidation,
    ValidationError,
    WrapSerializer,
)

from tvmbench.model.change import Anomaly, Cause, Change, CompileChange, ProbeChange
from tvmbench.model.errors import UsageError
from tvmbench.model.peer_times import PeerTimes
from tvmbench.model.result import METRICS, Result
from tvmbench.model.saved import Description, SavedComparison, SavedRun
from tvmbench.storage.files import write_text

type _Object = dict[str, Any]

FORMAT = 1
_PATH_KEYS = "path", "ffi_path", "core_paths", "libraries"
_UNKNOWN_MACHINE = dict.fromkeys(("cpu", "arch", "cores", "memory_bytes", "os"))


def strip_local_paths(tvm: Mapping[str, Any]) -> _Object:
    """Return the metadata `tvm` without its file paths, which a published result must not have."""
    return {key: value for key, value in tvm.items() if key not in _PATH_KEYS}


def _check_tvm(tvm: _Object) -> _Object:
    for key in ("version", "commit", "build_hash"):
        if key not in tvm:
            raise ValueError(f"its TVM has no {key!r}")
    return tvm


def _flatten_result(result: Result, serialize: SerializerFunctionWrapHandler) -> _Object:
    row: _Object = serialize(result)
    del row["variant"], row["undecidable"]
    if timing := row.pop("timing"):
        row |= {"seconds": result.seconds, **timing}
    return {
        "case": result.case,
        **result.variant.axes,
        **row,
        "metrics": {name: result.metrics[name] for name in METRICS if name in result.metrics},
        "failed": result.failed,
        "outcome": result.outcome,
        "outcomes": result.check_outcomes,
    }


def _parse_row(row: _Object) -> _Object:
    """Nest the variant's and the timing's keys. Each dataclass ignores the keys of the others."""
    return row | {"variant": row, "timing": row if "samples" in row else None}


def _flatten_change(change: Change, serialize: SerializerFunctionWrapHandler) -> _Object:
    row = serialize(change)
    del row["variant"]
    time = change.measures.get("time")
    timing = {"ratio": time and time.value, "timing": time and time.verdict}
    return {"case": change.case, **change.variant.axes, **timing, "outcome": change.outcome, **row}


def _serialize_peer_times(times: PeerTimes, serialize: SerializerFunctionWrapHandler) -> _Object:
    return {
        **serialize(times),
        "seconds": times.seconds,
        "lead": times.speedup,
        "limit_seconds": times.roofline and times.roofline.seconds,
    }


class _Run(BaseModel):
    """The keys that a run's file shares with each side of a comparison."""

    date: str
    tvm: Annotated[_Object, AfterValidator(_check_tvm), PlainSerializer(strip_local_paths)]
    # A user may have set `machine` and `settings` to null before sharing the file.
    machine: Annotated[_Object, BeforeValidator(lambda value: _UNKNOWN_MACHINE | dict(value or {}))]
    settings: Annotated[_Object, BeforeValidator(lambda value: value or {})]
    arguments: Sequence[str] = ()
    digests: Mapping[str, str] = Field({}, alias="cases")
    results: Sequence[
        Annotated[Result, BeforeValidator(_parse_row), WrapSerializer(_flatten_result)]
    ] = ()

    @classmethod
    def from_saved(cls, run: SavedRun) -> Self:
        """Build the model without validation. Fields that `cls` does not declare are dropped."""
        return cls.model_construct(**run.header, **vars(run))

    def to_saved(self) -> SavedRun:
        fields = dict(self)
        header = {key: fields.pop(key) for key in ("date", "tvm", "machine", "settings")}
        return SavedRun(header, **fields)


class _RunFile(_Run):
    """The file of `check` or `run`. Its field names are those of `SavedRun`."""

    caveats: Sequence[str] = ()
    peer_times: Sequence[Annotated[PeerTimes, WrapSerializer(_serialize_peer_times)]] = Field(
        (), alias="races"
    )
    anomalies: Sequence[Anomaly] = ()
    descriptions: Mapping[str, Description] = {}


def _flatten_side(run: SavedRun) -> _Object:
    side = _Run.from_saved(run).model_dump(by_alias=True)
    return {**side.pop("tvm"), **side}


def _parse_side(side: _Object) -> SavedRun:
    run_keys = {field.alias or name for name, field in _Run.model_fields.items()}
    tvm = {key: side[key] for key in side if key not in run_keys}
    return _Run.model_validate(side | {"tvm": tvm}).to_saved()


type _Side = Annotated[SavedRun, BeforeValidator(_parse_side), PlainSerializer(_flatten_side)]


class _ComparisonFile(BaseModel):
    """The file of `compare`. Its field names are those of `SavedComparison`, and `causes`."""

    base: _Side
    new: _Side
    changes: Sequence[
        Annotated[Change, BeforeValidator(_parse_row), WrapSerializer(_flatten_change)]
    ]
    arguments: Sequence[str] = ()
    caveats: Sequence[str] = ()
    probes: Sequence[ProbeChange] = ()
    compile_change: CompileChange | None = Field(None, alias="compiling")
    causes: SkipValidation[Sequence[Cause]] = ()
    """Written for other programs. Reports derive the causes from `changes`."""
    anomalies: Sequence[Anomaly] = ()
    descriptions: Mapping[str, Description] = {}

    def to_saved(self) -> SavedComparison:
        return SavedComparison(**{name: value for name, value in self if name != "causes"})


def save_results(
    path: Path, saved: SavedRun | SavedComparison, causes: Sequence[Cause] = ()
) -> None:
    """Write `saved` to `path`. For a comparison, also write `causes`."""
    document: BaseModel
    if isinstance(saved, SavedRun):
        document = _RunFile.from_saved(saved)
    else:
        document = _ComparisonFile.model_construct(**vars(saved), causes=causes)
    write_json(path, document.model_dump(by_alias=True))


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **document}, indent=1) + "\n")


def _summarize_error(error: Exception) -> str:
    if isinstance(error, ValidationError):
        details = error.errors()[0]
        return f"{'.'.join(map(str, details['loc']))}: {details['msg']}"
    return f"{type(error).__name__}: {error}"


def load_results(path: Path) -> SavedRun | SavedComparison:
    """Read a file that `save_results` wrote, or raise `UsageError`."""
    try:
        document = json.loads(path.read_bytes())
        if document["format"] > FORMAT:
            raise UsageError(f"{path}: a newer tvmbench wrote this, in format {document['format']}")
        if "results" in document:
            return _RunFile.model_validate(document).to_saved()
        return _ComparisonFile.model_validate(document).to_saved()
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError) as error:
        cause = _summarize_error(error)
        raise UsageError(
            f"{path}: not the --json file of a check, a run or a comparison ({cause})"
        ) from None


def load_run(path: Path) -> SavedRun:
    if not isinstance(saved := load_results(path), SavedRun):
        raise UsageError(f"{path}: this is a comparison, not a check or a run")
    return saved
