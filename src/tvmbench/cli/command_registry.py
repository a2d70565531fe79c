"""How a function becomes a command: its options, its errors, and its progress."""

import dataclasses
import inspect
import io
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import typer

from tvmbench.model.errors import Exit, SetupError, UsageError

_LOG_SECONDS = 20
# How a failed allocation appears when a thread is started, a library is loaded, or in C++.
_ALLOCATION_FAILURE = re.compile(
    r"can't start new thread|failed to map segment|cannot allocate memory|bad_alloc", re.IGNORECASE
)

app = typer.Typer(
    help="Find out whether the code that TVM generates has become wrong, wasteful or slow.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
)


def log_message(message: str) -> None:
    typer.echo(message, err=True)


def _spelled_out(
    function: Callable[..., Exit], without: Sequence[str]
) -> tuple[inspect.Signature, dict[str, Any]]:
    """The signature with each group of options replaced by its fields, and the groups by name."""
    parameters, groups = list[inspect.Parameter](), {}
    for parameter in inspect.signature(function).parameters.values():
        if dataclasses.is_dataclass(group := parameter.annotation) and isinstance(group, type):
            groups[parameter.name] = group
            parameters += inspect.signature(group).parameters.values()
        else:
            parameters.append(parameter)
    kept = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters if each.name not in without]
    return inspect.Signature(kept), groups


def _format_unexpected_error(error: Exception) -> str:
    """Return one line if memory ran out, and otherwise the traceback."""
    lines = str(error).strip().splitlines()
    causes = lines if isinstance(error, MemoryError) else filter(_ALLOCATION_FAILURE.search, lines)
    if (cause := next(iter(causes), None)) or isinstance(error, MemoryError):
        return f"out of memory: {cause or 'an allocation failed'}"
    return "".join(traceback.format_exception(error))


def register_command(
    name: str, help: str | None = None, without: Sequence[str] = ()
) -> Callable[[Callable[..., Exit]], Any]:
    """Register a function that returns the exit status. No error of ours may exit with 1.

    A parameter that is a dataclass stands for an option for each field, less those `without`.
    """

    def register(function: Callable[..., Exit]) -> Any:
        signature, groups = _spelled_out(function, without)

        def guarded(**options: Any) -> None:
            for parameter, group in groups.items():
                fields = (field.name for field in dataclasses.fields(group))
                options[parameter] = group(**{f: options.pop(f) for f in fields if f in options})
            if isinstance(sys.stdout, io.TextIOWrapper):  # a case's name may be in any script
                sys.stdout.reconfigure(errors="backslashreplace")
            try:
                status = function(**options)
            except UsageError as error:
                log_message(str(error))
                status = Exit.USAGE
            except (SetupError, OSError) as error:
                if not isinstance(error, BrokenPipeError):
                    log_message(str(error))
                status = Exit.INCONCLUSIVE
            except Exception as error:
                log_message(_format_unexpected_error(error))
                status = Exit.INCONCLUSIVE
            raise typer.Exit(status)

        guarded.__annotations__ = {
            key: each.annotation for key, each in signature.parameters.items()
        }
        vars(guarded)["__signature__"] = signature
        app.command(name, help=help or function.__doc__)(guarded)
        return function

    return register


def track_progress[T](items: Iterable[T], total: int, logged: bool = False) -> Iterator[T]:
    """A bar on a terminal. It is redrawn only between items, so it never disturbs a timing.

    With `logged`, output that is no terminal gets a line now and then.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(soft_wrap=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    hidden = not console.is_terminal
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=hidden
    ) as bar:
        task = bar.add_task("cases", total=total)
        bar.refresh()
        began = noted = time.monotonic()
        for number, item in enumerate(items, 1):
            yield item
            if logged and hidden and time.monotonic() - noted > _LOG_SECONDS:
                noted = time.monotonic()
                log_message(f"{number} of {total} cases after {noted - began:.0f} s")
            bar.update(task, advance=1, refresh=True)
