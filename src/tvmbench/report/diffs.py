"""Marks the tokens that changed within the lines of a unified diff."""

import difflib
import itertools
import re
from collections.abc import Iterator, Sequence

Span = tuple[str, bool]
"""A substring of a line, and whether it changed."""
# Matching tokens takes quadratic time, so longer lines are not marked.
_MAX_TOKENS = 2000


def mark_changes(diff: Sequence[str]) -> Iterator[tuple[str, list[Span]]]:
    """Yield the sign and the spans of each line of `diff`.

    Tokens are compared only where removed lines are followed by equally many added lines.
    """
    blocks = [list(block) for _, block in itertools.groupby(diff, lambda line: line[:1])]
    for before, block, after in zip([[], *blocks], blocks, [*blocks[1:], []], strict=False):
        sign = block[0][:1]
        other = {"-": after, "+": before}.get(sign, [])
        is_paired = len(other) == len(block) and {sign, other[0][:1]} == {"-", "+"}
        for index, line in enumerate(block):
            yield sign, _split_into_spans(line, other[index]) if is_paired else [(line, False)]


def _split_into_spans(line: str, other_line: str) -> list[Span]:
    tokens, other_tokens = (re.findall(r"\w+|\W", text[1:]) for text in (line, other_line))
    if max(len(tokens), len(other_tokens)) > _MAX_TOKENS:
        return [(line, False)]
    opcodes = difflib.SequenceMatcher(None, tokens, other_tokens, autojunk=False).get_opcodes()
    spans = (("".join(tokens[i:j]), tag != "equal") for tag, i, j, *_ in opcodes if i < j)
    return [(line[0], False), *spans]
