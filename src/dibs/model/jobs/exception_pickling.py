"""Pickles an exception so that it is rebuilt as itself, whatever arguments its class takes.

Pickle calls the class with the exception's `args`. That fails, or garbles the message, for a class whose
`__init__` takes other arguments than it passes on.

Interpreters are sent this file as text, so it imports nothing of dibs, and its pickles name nothing of dibs.
"""

from __future__ import annotations

import copyreg
from types import FunctionType, MemberDescriptorType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LEFT_OUT = ("obj", "__suppress_context__")
"""An AttributeError's `obj` may be anything, and Python does not pickle it either."""


def reduce_exception(error: BaseException) -> Any:
    """Returns a value for `reducer_override`, which skips the class's own `__init__` and `__new__`."""
    kind = type(error)

    def is_own(name: str) -> bool:
        return isinstance(getattr(kind, name), FunctionType)

    knows_how = is_own("__reduce__") or is_own("__reduce_ex__") or kind in copyreg.dispatch_table
    if knows_how or not (is_own("__init__") or is_own("__new__")):
        return NotImplemented
    new = next(base.__new__ for base in kind.__mro__ if not isinstance(base.__new__, FunctionType))
    state = dict(vars(error))
    # Fields such as `errno`, and any `__slots__`, are kept outside the instance's dict.
    for base in kind.__mro__:
        for name, field in vars(base).items():
            is_field = isinstance(field, MemberDescriptorType) and name not in _LEFT_OUT
            if is_field and (value := getattr(error, name, None)) is not None:
                state[name] = value
    arguments = error.args
    if any(base.__name__ == "BaseExceptionGroup" for base in kind.__mro__):  # Its fields cannot be set later.
        arguments = state.pop("message"), state.pop("exceptions")
    return new, (kind, *arguments), {**state, "args": error.args}
