"""Reads the `# graphlog: ignore[KIND]` comments of a source file."""

from __future__ import annotations

import linecache
import re
import tokenize
from typing import Dict, FrozenSet, Iterator, Sequence

from ..._data.findings import parse_kind
from ..._data.messages import InputError
from ..._log import logger

KindsByLine = Dict[int, FrozenSet[str]]

_COMMENT = re.compile(r"#\s*graphlog\s*:\s*ignore\s*(?:\[([^\]]*)\])?", re.IGNORECASE)
_NO_CODE = (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT)
_known: dict[str, tuple[Sequence[str], KindsByLine]] = {}  # by file, with the lines that were read


def accepted_in(file: str) -> KindsByLine:
    """Return the kinds that are accepted on each line. A comment covers its whole statement."""
    try:
        linecache.checkcache(file)
        lines = linecache.getlines(file)  # it also holds a notebook's cells
        if file not in _known or _known[file][0] is not lines:
            has_comment = "graphlog" in (text := "".join(lines)).lower() and _COMMENT.search(text)
            _known[file] = lines, _read(file, lines) if has_comment else {}
    except (SyntaxError, ValueError, tokenize.TokenError):  # it is no longer what was imported
        return {}
    return _known[file][1]


def _read(file: str, lines: Sequence[str]) -> KindsByLine:
    found: KindsByLine = {}
    first = 0  # the line on which the present statement began
    kinds: frozenset[str] = frozenset()
    for token in tokenize.generate_tokens(iter(lines).__next__):
        line = token.start[0]
        if token.type == tokenize.COMMENT:
            named = frozenset(_kinds(token.string, f"{file}:{line}"))
            if first:
                kinds |= named
            elif named:
                logger.warning("%s:%d: put this comment after the code that it is for", file, line)
        elif token.type == tokenize.NEWLINE:
            if kinds:
                found.update(dict.fromkeys(range(first, line + 1), kinds))
            first, kinds = 0, frozenset()
        elif not first and token.type not in _NO_CODE:
            first = line
    return found


def _kinds(comment: str, place: str) -> Iterator[str]:
    for match in _COMMENT.finditer(comment):
        words = [each for each in (match[1] or "").split(",") if each.strip()]
        if not words:
            logger.warning("%s: name a kind, as in `# graphlog: ignore[no gradient]`", place)
        for word in words:
            try:
                yield parse_kind(word)
            except InputError as error:
                logger.warning("%s: %s", place, error)
