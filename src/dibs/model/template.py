"""Fills an array's placeholders: `{}`, `{column}`, and `{{}}` for a literal `{}`."""

import re
import shlex
from collections.abc import Mapping

Values = Mapping[str, str]
"""By column. The item itself is under the empty name."""

_PLACEHOLDER = re.compile(r"\{\{\}\}|\{([^{}]*)\}")
_SHELL_TOKEN = re.compile(_PLACEHOLDER.pattern + r"""|\\[\\"'$`]?|\$\(|["'()]""")


def fill(text: str, values: Values) -> str:
    return _PLACEHOLDER.sub(lambda match: "{}" if match[1] is None else values.get(match[1], match[0]), text)


def names(text: str) -> list[str]:
    """What stands between single braces."""
    return [match[1] for match in _PLACEHOLDER.finditer(text) if match[1]]


def fill_script(script: str, values: Values) -> str:
    """Fills a shell script so that each value is one word, whatever quotes stand around its placeholder.

    A value that needs quoting goes through a variable. The shell never runs a variable's content, so a
    script whose quoting is misjudged here can split a value, but not execute it.
    """
    variables: dict[str, str] = {}
    nesting = [""]

    def follow(token: str) -> None:
        inside = nesting[-1]
        if inside == "'":
            if token.endswith("'"):
                nesting.pop()
        elif token == inside or (token == ")" and inside == "("):
            nesting.pop()
        elif token == "$(" or (token in ("'", '"', "(") and inside != '"'):
            nesting.append(token[-1])

    def replace(match: re.Match[str]) -> str:
        token, name = match[0], match[1]
        if token == "{{}}":
            return "{}"
        if name is None:
            follow(token)
            return token
        if name not in values:
            return "{" + _SHELL_TOKEN.sub(replace, name) + "}"
        value = values[name]
        if shlex.quote(value) == value:
            return value
        word = "${" + variables.setdefault(value, f"_dibs{len(variables) + 1}") + "}"
        return {'"': word, "'": f"'\"{word}\"'"}.get(nesting[-1], f'"{word}"')

    body = _SHELL_TOKEN.sub(replace, script)
    return "".join(f"{variable}={shlex.quote(value)}; " for value, variable in variables.items()) + body
