"""Formats the numbers, phrases and command lines that all reports use."""

import shlex
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvmbench.model.messages import Installation
from tvmbench.model.result import Kernel, Result, Role, Status
from tvmbench.model.variant import Fusion, Schedule, Target, Variant

_STATUS_LABELS = {
    Status.FAIL: "failed",
    Status.ERROR: "could not be checked",
    Status.UNVERIFIED: "unverified",
    Status.PASS: "passed",
    Status.KNOWN: "known",
    Status.COMPILED: "compiled only",
    Status.SKIP: "skipped",
}


def format_duration(seconds: float | None) -> str:
    """Format `seconds` with three significant digits and a unit, or return "" for None."""
    if seconds is None:
        return ""
    rounded = float(f"{seconds:.3g}")
    units = (1, "s"), (1e3, "ms"), (1e6, "us")
    scale, unit = next(((s, u) for s, u in units if rounded * s >= 1), (1e9, "ns"))
    return f"{rounded * scale:g} {unit}"


def round_for_chart(value: float) -> float:
    """Round `value` to four significant digits, which keeps the embedded chart data small."""
    return float(f"{value:.4g}")


def format_factor(ratio: float) -> str:
    return f"{ratio:.0f}x" if ratio >= 100 else f"{ratio:.3g}x"


def format_ratio(ratio: float) -> str:
    """Format `ratio` like `format_factor`, but with three decimals if it is within 5% of 1."""
    return f"{ratio:.3f}x" if abs(ratio - 1) < 0.05 else format_factor(ratio)


def format_range(values: Sequence[float], format_value: Callable[[float], str]) -> str:
    """Return "MIN to MAX" for `values`, or a single value if both have the same text."""
    return " to ".join(dict.fromkeys(map(format_value, (min(values), max(values)))))


def format_percent_change(ratio: float) -> str:
    return f"{abs(ratio - 1):.0%} {'more' if ratio > 1 else 'less'}"


def format_truncated_list(names: Sequence[str], max_count: int = 3) -> str:
    """Join the first `max_count` of `names`, and append the number of the others."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_variants(variants: Sequence[Variant]) -> str:
    return format_truncated_list(list(map(str, variants)), 1)


def truncate_text(text: str, max_length: int) -> str:
    return f"{text[:max_length]}..." if len(text) > max_length else text


def format_bytes(byte_count: int) -> str:
    power = min(max(byte_count.bit_length() - 1, 0) // 10, 3)
    return f"{byte_count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def format_installation(tvm: Installation) -> str:
    return f"TVM {tvm.version}{f' ({tvm.commit})' if tvm.commit else ''} from {tvm.path}"


def format_machine(machine: Mapping[str, Any]) -> str:
    parts = (
        machine["cpu"],
        machine["cores"] and format_count(machine["cores"], "core"),
        machine["memory_bytes"] and format_bytes(machine["memory_bytes"]),
        machine["os"],
    )
    return ", ".join(filter(None, parts)) or "an unknown machine"


def format_status_counts(results: Iterable[Result]) -> str:
    counts = Counter(result.status for result in results)
    return ", ".join(f"{counts[s]} {label}" for s, label in _STATUS_LABELS.items() if counts[s])


def format_shapes(shapes: Sequence[Sequence[int]]) -> str:
    return " ".join(f"({','.join(map(str, shape))})" for shape in shapes)


def describe_kernel_overhead(kernel: Kernel) -> str:
    """Describe the copying and avoidable work of `kernel`, or return "" if it has none."""
    size = format_bytes(kernel.bytes_written)
    role_descriptions = {
        Role.COPY: f"copies {size} unchanged",
        Role.PASSTHROUGH: f"copies {size} from an argument to a result",
        Role.LAYOUT: f"rearranges {size}",
    }
    parts = [
        role_descriptions.get(kernel.role),
        "reads only weights" if kernel.constant else None,
        *(grid.inefficiency for grid in kernel.grids),
    ]
    return ", ".join(filter(None, parts))


def get_stock_variant(variant: Variant) -> Variant:
    """Return the baseline of "vs stock": the same target with fusion on, stock and one thread."""
    return replace(variant, fusion=Fusion.ON, schedule=Schedule.STOCK).baseline


def compute_speedup(result: Result, case_results: Iterable[Result]) -> float | None:
    """Return the speed-up of `result` over the stock variant, if both were timed on one device."""
    stock_variant = get_stock_variant(result.variant)
    stock = next((other.timing for other in case_results if other.variant == stock_variant), None)
    if stock and result.timing and stock.timed_on == result.timing.timed_on:
        return statistics.median(stock.samples) / statistics.median(result.timing.samples)
    return None


def format_unverified(result: Result) -> str:
    """Name the unverified checks of `result` with their causes, or return "" if it has none."""
    checks, causes = ", ".join(result.unverified_checks), "; ".join(result.unverified_causes)
    is_listed = checks and result.status not in (Status.SKIP, Status.ERROR)
    return f"{checks} unverified ({causes or 'not measured'})" if is_listed else ""


def describe_coverage(results: Sequence[Result]) -> list[str]:
    """List the non-default references and devices of `results`, and the checks they omit."""
    references = sorted({result.reference for result in results if result.reference})
    lines = [
        f"values compared with {reference}: "
        + format_truncated_list(sorted({r.case for r in results if r.reference == reference}))
        for reference in references
    ]
    values_by_template: dict[str, list[str | None]] = {
        "values checked on {value}: {variants}": [
            r.device for r in results if "values" in r.checked
        ],
        "timed on {value}: {variants}": [r.timing.timed_on for r in results if r.timing],
        "not checked in {variants}: {value}": [text for r in results for text in r.unchecked],
        "affects {variants}, and is not a verdict on TVM: {value}": [
            format_unverified(r) or "; ".join(r.missing_causes)
            for r in results
            if r.missing_causes or not r.unchecked
        ],
        "skipped {variants}: {value}": [r.reason for r in results if r.is_retired],
    }
    for template, values in values_by_template.items():
        for value, count in Counter(filter(None, values)).items():
            lines.append(template.format(value=value, variants=format_count(count, "variant")))
    # A target that has no device on this machine can pass only with --compile-only.
    if any("values" in r.unverified and "run" not in r.checked and r.unchecked for r in results):
        lines.append("to accept unchecked values, pass --compile-only")
    return lines


def get_selection_options(case: str, variant: Variant) -> list[str]:
    """Return the options that select only `variant` of `case`. `--threads N` comes last."""
    axes = ((f"--{axis}", str(value)) for axis, value in variant.axes.items() if value != "cpu")
    return ["-k", case, *(argument for option in axes for argument in option)]


def format_command(
    name: str, arguments: Sequence[str], case: str, variant: Variant | None = None
) -> str:
    """Return the command `tvmbench NAME ARGUMENTS`, restricted to `case` and `variant`."""
    selection = get_selection_options(case, variant) if variant else ["-k", case]
    return shlex.join(["tvmbench", name, *arguments, *selection])


def format_show_command(result: Result, arguments: Sequence[str]) -> str:
    """Return the `show` command for `result`. `arguments` select the case files and the TVM."""
    selection = get_selection_options(result.case, result.variant)
    if result.variant.target is Target.CPU:
        del selection[-2:]  # --threads does not affect CPU code
    return shlex.join(["tvmbench", "show", *arguments, *selection])
