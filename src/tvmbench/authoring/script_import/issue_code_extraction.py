"""Extracts Python code from a bug report that also has prose, logs and quote markers."""

import ast
import itertools
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvmbench.model.errors import InvalidCase

_FENCE = re.compile(r"\s*(```+|~~~+)\s*([\w+-]*)[^`]*$")
_OTHER_LANGUAGES = {"cmake", "diff", "json", "yaml", "llvm", "cuda", "toml"}
_CONTINUATION = re.compile(r"[)\]}]|(else|elif|except|finally)\b")
_LOOKS_LIKE_CODE = re.compile(
    r"(@|def |class |with |for |[\w.]+\(|[\w, .]+ = )(?s:.*)\b(tvm|tvm_tirx|relax|R|T|sch|mod)\b"
)
_TVMSCRIPT_TYPE = re.compile(r"\b(?:(R|relax)\.Tensor|T\.(?:Buffer|handle))\b")
_ASSIGNED_NAME = re.compile(r"([A-Za-z_]\w*)(?:\[.*\]|:[^=]+)? *[-+*/]?=(?!=)")
_PASSES_DATA = re.compile(r"(\w+ *= *)?(print\()?\w+(\[.\w+.\]|\.set_input)\(")
_LINE_NUMBER = re.compile(r" *(\d+)(?:\t| *[:|] ?| |$)")
_MIN_NUMBERED_LINES = 3
# Maps the typographic dashes and quotes that editors insert back to ASCII.
_TYPOGRAPHY = str.maketrans("\u2010\u2011\u2013\u2212\u2018\u2019\u201c\u201d", "----''\"\"")
RELAY_MESSAGE = "it uses Relay, which no supported TVM has; rewrite the program in Relax"
_MAX_STATEMENT_CHUNKS = 40
"""The number of chunks from `_split_into_chunks` that one statement may span."""


@dataclass(frozen=True)
class ReportCode:
    text: str
    """The report with its non-code lines blanked out, which preserves line numbers."""
    syntax_errors: Sequence[InvalidCase]
    """The errors of the blocks that look like code but have no valid statement."""

    def restore_decorators(self) -> str:
        """Return the code, with a decorator on each TVMScript definition that lacks one."""
        lines, missing = self.text.split("\n"), dict[int, str]()
        for node in ast.walk(parse_python(self.text)):
            if isinstance(node, ast.FunctionDef) and not node.decorator_list:
                if match := _TVMSCRIPT_TYPE.search(ast.unparse(node.args)):
                    missing[node.lineno] = "@R.function" if match[1] else "@T.prim_func"
            elif isinstance(node, ast.ClassDef) and not (node.decorator_list or node.bases):
                functions = (member for member in node.body if isinstance(member, ast.FunctionDef))
                if any(_TVMSCRIPT_TYPE.search(ast.unparse(member.args)) for member in functions):
                    missing[node.lineno] = "@I.ir_module"
        for line_number, decorator in missing.items():
            line = lines[line_number - 1]
            lines[line_number - 1] = f"{line[: len(line) - len(line.lstrip())]}{decorator}\n{line}"
        return re.sub(r"\n{4,}", "\n\n\n", "\n".join(lines)).strip() + "\n"


def uses_relay(code: str) -> bool:
    return bool(re.search(r"\brelay\.\w|\bimport .*\brelay\b|\btvm\.relay\b", code))


def parse_python(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # such as for an invalid escape sequence
        return ast.parse(text)


def _find_syntax_error(lines: Sequence[str]) -> SyntaxError | None:
    try:
        parse_python("\n".join(lines))
    except SyntaxError as error:
        return error
    except ValueError, RecursionError, MemoryError:
        return SyntaxError("this is not Python")
    return None


def _split_at_fences(lines: Sequence[str]) -> Iterator[tuple[int, list[str], str | None]]:
    """Yield each segment's first line index, its lines, and its language (None if unfenced)."""
    start, language = 0, None
    for index, line in enumerate(lines):
        if match := _FENCE.match(line):
            yield start, list(lines[start:index]), language
            start, language = index + 1, match[2].lower() if language is None else None
    yield start, list(lines[start:]), language


def _split_into_chunks(lines: Sequence[str]) -> Iterator[list[str]]:
    """Split `lines` before each line that could begin a top-level statement, at any indentation."""
    chunk: list[str] = []
    margin: int | None = None
    for line in lines:
        text = line.lstrip()
        indent, is_code = len(line) - len(text), bool(text) and not text.startswith("#")
        if is_code and (margin is None or (indent <= margin and not _CONTINUATION.match(text))):
            yield chunk
            # Prose opens no block, so an indented line after it starts a new chunk.
            opens_block = re.match(r"@|(def|class|with|for|while|if|try)\b|[\w.\[\], ]+[=(]", text)
            chunk, margin = [], indent if opens_block else None
        chunk.append(line)
    yield chunk


def _is_statement(lines: Sequence[str]) -> bool:
    """Return whether `lines`, which must parse, are code and not prose such as `Note: this`."""
    return any(
        not isinstance(statement, ast.AnnAssign | ast.Expr) or isinstance(statement.value, ast.Call)
        for statement in parse_python("\n".join(lines)).body
    )


def _remove_indentation(lines: Sequence[str]) -> list[str]:
    return textwrap.dedent("\n".join(lines)).split("\n") if lines else []


@dataclass(frozen=True)
class _InvalidStatement:
    text: str
    error: InvalidCase

    def can_provide_data(self, code: str) -> bool:
        """Return whether `text` calls a VM, or assigns an array or a variable that `code` uses."""
        if _PASSES_DATA.match(self.text):
            return True
        if not (assignment := _ASSIGNED_NAME.match(self.text)):
            return False
        value = self.text[assignment.end() :]
        if re.match(r" *(np|numpy|torch)\.\w", value):
            return True
        return bool(re.match(r" *[\w.]*[(\[]", value) and re.search(rf"\b{assignment[1]}\b", code))


def _extract_code_lines(
    lines: Sequence[str], first_index: int
) -> tuple[list[str], list[_InvalidStatement]]:
    if not _find_syntax_error(dedented := _remove_indentation(lines)):
        return dedented if _is_statement(dedented) else [""] * len(lines), []
    chunks, code_lines, invalid = list(filter(None, _split_into_chunks(lines))), list[str](), []
    while chunks:
        # A decorator, an open bracket or an open string parses only with subsequent chunks.
        joined = map(_remove_indentation, itertools.accumulate(chunks[:_MAX_STATEMENT_CHUNKS]))
        count, chunk = next(
            ((n, x) for n, x in enumerate(joined, 1) if not _find_syntax_error(x)), (0, [])
        )
        if not count:
            count, chunk = 1, _remove_indentation(chunks[0])
            error = _find_syntax_error(chunk)
            if error and chunk[0][:1] != "@":
                line = first_index + len(code_lines) + (error.lineno or 1)
                cause = InvalidCase(f"can't read this code: {error.msg}", line=line)
                invalid.append(_InvalidStatement("\n".join(chunk), cause))
        code_lines += (
            chunk if not _find_syntax_error(chunk) and _is_statement(chunk) else [""] * len(chunk)
        )
        del chunks[:count]
    return code_lines, invalid


def extract_code(text: str) -> ReportCode:
    """Extract the code from `text`.

    Raises `InvalidCase` if a statement with a syntax error shares a block with valid code, or may
    define input data.
    """
    lines = re.split(r"\r\n?|\n", text.replace("\xa0", " "))
    if not _find_syntax_error(expanded := [line.expandtabs(4) for line in lines]):
        return ReportCode("\n".join(expanded), ())
    lines = [re.sub(r"^(>>> |\.\.\. | *(> ?)+)", "", line) for line in lines]
    lines = [line.translate(_TYPOGRAPHY).expandtabs(4) for line in _remove_line_numbers(lines)]
    code_lines, syntax_errors, invalid = (
        [""] * len(lines),
        list[InvalidCase](),
        list[_InvalidStatement](),
    )
    for first_index, segment, language in _split_at_fences(lines):
        if language not in _OTHER_LANGUAGES:
            code, statements = _extract_code_lines(_remove_tracebacks(segment), first_index)
            errors = [x.error for x in statements if _LOOKS_LIKE_CODE.match(x.text)]
            if errors and any(code):
                raise errors[0]
            code_lines[first_index : first_index + len(code)] = code
            syntax_errors += errors
            invalid += statements
    code_text = "\n".join(code_lines)
    for statement in invalid:
        if statement.can_provide_data(code_text):
            raise statement.error
    return ReportCode(code_text, syntax_errors)


def _remove_line_numbers(lines: Sequence[str]) -> list[str]:
    """Remove consecutive numbers at the start of lines, as `cat -n` and `grep -n` print them."""
    matches = list(map(_LINE_NUMBER.match, lines))

    def get_offset(index: int) -> int | None:
        return int(match[1]) - index if (match := matches[index]) else None

    result = list(lines)
    for offset, group in itertools.groupby(range(len(lines)), get_offset):
        indices = list(group)
        if offset is not None and len(indices) >= _MIN_NUMBERED_LINES:
            for index in indices:
                result[index] = _LINE_NUMBER.sub("", lines[index], count=1)
    return result


def _remove_tracebacks(lines: Sequence[str]) -> list[str]:
    """Blank out each traceback in `lines`, up to its first unindented line."""
    result, is_inside = [], False
    for line in lines:
        is_start = bool(re.match(r'\s*(Traceback \(most|File ".*", line \d|error: )', line))
        is_inside = is_start or (is_inside and line[:1].isspace())
        result.append("" if is_inside else line)
    return result
