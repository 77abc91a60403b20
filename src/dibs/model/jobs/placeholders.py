"""Fills an array's placeholders: `{}`, `{column}`, and `{{}}` for a literal `{}`.

`${column}` is a shell's variable and no placeholder, unless its `$` is escaped with a backslash.
"""

import re
import shlex
from collections.abc import Mapping

Values = Mapping[str, str]
"""The values of one task, by column name. The whole item is under the empty name."""

_PLACEHOLDER = re.compile(r"\{\{\}\}|(?:(?<!(?<![\\$])\$)|(?=\{\}))\{([^{}]*)\}")
_PLACEHOLDER_OR_BRACKET = re.compile(_PLACEHOLDER.pattern + r"|[][{}]")
_SHELL_TOKEN = re.compile(
    _PLACEHOLDER.pattern
    + r"""|(?<!<)<<-?[ \t]*(?P<quote>['"\\]?)(?P<end>[A-Za-z_][\w.-]*)['"]?"""
    + r"""|(?<![^\s;&|(])#|\\[\\"'$`]?|\$\(|["'()`\n]"""
)


def fill(text: str, values: Values) -> str:
    if "{" not in text:
        return text
    return _PLACEHOLDER.sub(lambda match: "{}" if match[1] is None else values.get(match[1], match[0]), text)


def fill_variable(text: str, values: Values) -> str:
    """Fills the value of a variable, which may be JSON. Inside braces or brackets, `{}` is left as it is."""
    depth = 0

    def filled(match: re.Match[str]) -> str:
        nonlocal depth
        if len(token := match[0]) == 1:
            depth = max(0, depth + (1 if token in "[{" else -1))
        return token if depth and token == "{}" else fill(token, values)

    return _PLACEHOLDER_OR_BRACKET.sub(filled, text)


def names(text: str) -> list[str]:
    """Returns the names that stand between single braces in the text."""
    return [match[1] for match in _PLACEHOLDER.finditer(text) if match[1]]


def fill_script(script: str, values: Values) -> str:
    """Fills a shell script so that each value is one word, whatever quotes stand around its placeholder.

    A value that needs quoting goes through a variable. The shell never runs a variable's content, so a
    script whose quoting is misjudged here can split a value, but not execute it.
    """
    return _Script(script, values).filled()


class _Script:
    """Scans a shell script once, tracking quotes and here-documents, and fills its placeholders."""

    def __init__(self, script: str, values: Values) -> None:
        self._script = script
        self._values = values
        self._variables: dict[str, str] = {}
        self._nesting = [""]
        self._documents: list[tuple[int, re.Match[str]]] = []
        """Here-documents whose text begins on the next line, each with the piece that announced it."""
        self._pieces: list[str] = []
        self._at = 0

    def filled(self) -> str:
        while match := _SHELL_TOKEN.search(self._script, self._at):
            self._copy(match.start())
            self._on_token(match)
        self._copy(len(self._script))
        assignments = (f"{variable}={shlex.quote(value)}; " for value, variable in self._variables.items())
        return "".join((*assignments, *self._pieces))

    def _copy(self, until: int, instead: str | None = None) -> None:
        self._pieces.append(self._script[self._at : until] if instead is None else instead)
        self._at = until

    def _on_token(self, match: re.Match[str]) -> None:
        token, inside = match[0], self._nesting[-1]
        quoted = inside in ("'", '"')
        if token == "{{}}":
            self._copy(match.end(), "{}")
        elif match[1] in self._values:
            self._copy(match.end(), self._as_one_word(self._values[match[1]], inside))
        elif match[1] is not None or (match["end"] and quoted):
            self._copy(match.start() + 1)
        elif token == "#" and not quoted:
            self._copy((self._script + "\n").index("\n", self._at))
        else:
            if match["end"]:
                self._documents.append((len(self._pieces), match))
            self._copy(match.end())
            while token == "\n" and self._documents and not quoted:
                self._fill_here_document(*self._documents.pop(0))
            if not match["end"]:
                self._track_nesting(token, inside)

    def _track_nesting(self, token: str, inside: str) -> None:
        if inside == "'":
            if token.endswith("'"):
                self._nesting.pop()
        elif (token == inside != "(") or (token == ")" and inside == "("):
            self._nesting.pop()
        elif token in ("$(", "`") or (token in ("'", '"', "(") and inside != '"'):
            self._nesting.append(token[-1])

    def _as_one_word(self, value: str, inside: str) -> str:
        if shlex.quote(value) == value:
            return value
        word = "${" + self._variables.setdefault(value, f"_dibs{len(self._variables) + 1}") + "}"
        return {'"': word, "'": f"'\"{word}\"'"}.get(inside, f'"{word}"')

    def _fill_here_document(self, piece: int, opening: re.Match[str]) -> None:
        closing = re.compile(rf"^\t*{re.escape(opening['end'])}$", re.MULTILINE).search(
            self._script, self._at
        )
        if closing is None:
            return
        text, end = self._script[self._at : closing.start()], opening["end"]
        if opening["quote"]:
            # The shell expands nothing in a quoted here-document, so values go in as they are. The end
            # marker is lengthened until no value can end the document early.
            text = fill(text, self._values)
            while end in text:
                end += "_"
            self._pieces[piece] = opening[0].replace(opening["end"], end)
        else:
            used = {name for name in ("", *names(text)) if name in self._values and f"{{{name}}}" in text}
            text = fill(text, {name: self._as_one_word(self._values[name], '"') for name in used})
        self._copy(closing.end(), text + end)
