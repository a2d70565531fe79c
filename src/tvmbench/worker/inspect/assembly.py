"""Extract each kernel's code from a module's assembly, without symbol names or debug directives."""

import functools
import hashlib
import re

_LABEL = re.compile(r'"?((?<=")[^"]+|[\w.$]+)"?:')
_TOKEN = re.compile(r"([\w.$]+)")
_DEBUG_LABEL = re.compile(r"\.?L(tmp|func_|loh)")  # `loh` labels are hints for Apple's linker
_BRANCH_LABEL = re.compile(r"\.?LBB")
_SYMBOL_PREFIXES = "", "_"  # Mach-O puts an underscore before each symbol
_DATA = re.compile(r"\.(byte|short|hword|long|word|quad|xword|zero)\b")
# The target of a call, or a symbol that is loaded from the GOT, on x86 and on ARM.
_REFERENCE = re.compile(r"(?:^(?:callq?|jmp|bl?) |:got:)_*([A-Za-z]\w*)|_*([A-Za-z]\w*)@")
_CALL_PREFIXES = "call", "jmp ", "b ", "bl "
_IGNORED_CALLEE = re.compile(r"TVMFFIError|tvm_set_raised|LBB")


class Assembly:
    """A module's assembly, indexed by symbol."""

    def __init__(self, text: str) -> None:
        self._symbols: dict[str, list[str]] = {}
        self._collect_kernel = functools.cache(self._normalize_kernel)
        body: list[str] = []
        for line in map(" ".join, map(str.split, text.splitlines())):
            if ":" in line and (label := _LABEL.match(line)):
                if _BRANCH_LABEL.match(line):
                    body.append(line)
                elif not _DEBUG_LABEL.match(line):
                    body = self._symbols[label[1]] = []
            elif line.startswith((".size", ".section")):
                body = []
            elif line and (line[0] != "." or _DATA.match(line)):
                body.append(line)

    def get_kernel_code(self, name: str) -> list[str]:
        """Return the body of the kernel `name`, then the parallel bodies and constants it uses.

        The wrapper that validates the arguments is omitted, unless LLVM inlined the kernel into it.
        """
        return self._collect_kernel(name)[0]

    def find_library_calls(self, name: str) -> set[str]:
        """Return the TVM runtime functions and C library functions that the kernel `name` calls."""
        symbols = self._collect_kernel(name)[1]
        internal = {symbol.lstrip("_") for symbol in symbols if "TVM" not in symbol}
        referenced = {
            "".join(groups)
            for symbol in symbols
            for line in self._symbols[symbol]
            if "@" in line or ":got:" in line or line.startswith(_CALL_PREFIXES)  # for speed
            for groups in _REFERENCE.findall(line)
        }
        return {callee for callee in referenced - internal if not _IGNORED_CALLEE.match(callee)}

    def _normalize_kernel(self, name: str) -> tuple[list[str], list[str]]:
        """Return the lines of the kernel `name`, and the symbols that contain them.

        Symbols and branch labels are renamed in order of first use, so that the lines do not depend
        on the module's other kernels.
        """
        names = f"{name}_compute_", f"__tvm_ffi_{name}"
        candidates = (prefix + candidate for candidate in names for prefix in _SYMBOL_PREFIXES)
        queue = [symbol for symbol in candidates if symbol in self._symbols][:1]
        aliases = dict.fromkeys(queue, "kernel")
        empty_symbols = {symbol: "text" for symbol, body in self._symbols.items() if not body}
        lines = []
        for symbol in queue:
            parts = _TOKEN.split("\n".join(self._symbols[symbol]))
            for token in dict.fromkeys(parts[1::2]):
                has_body = bool(self._symbols.get(token))
                if token not in aliases and (has_body or _BRANCH_LABEL.match(token)):
                    aliases[token] = f"L{len(aliases)}"
                    queue += [token] if has_body else []
            renamed = "".join(map((empty_symbols | aliases).get, parts, parts))
            lines += [f"{aliases[symbol]}:", *renamed.splitlines()]
        return lines, queue


def count_instructions(lines: list[str]) -> int:
    """Count the lines that are instructions, and not labels or directives."""
    return sum(not line.startswith(".") and not line.endswith(":") for line in lines)


def hash_lines(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]
