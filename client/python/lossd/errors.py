"""What lossd raises and warns."""

_CODES = {
    1: "cancelled",
    3: "invalid_argument",
    4: "deadline_exceeded",
    5: "not_found",
    7: "permission_denied",
    8: "resource_exhausted",
    9: "failed_precondition",
    12: "unimplemented",
    14: "unavailable",
    15: "data_loss",
    16: "unauthenticated",
}


_MAX_TEXT_BYTES = 1024


def _cut_middle(text: bytes, most: int) -> bytes:
    half = (most - 3) // 2
    return text if len(text) <= most else text[:half] + b"..." + text[-half:]


def _shorten(message: str) -> str:
    """Cuts as the C++ `Error` does: first huge words, which are a caller's values, then all."""
    text = message.encode(errors="backslashreplace")
    if len(text) <= _MAX_TEXT_BYTES:
        return message
    text = b" ".join(_cut_middle(word, _MAX_TEXT_BYTES // 4) for word in text.split(b" "))
    return _cut_middle(text, _MAX_TEXT_BYTES).decode(errors="ignore")  # drops split characters


class Error(RuntimeError):
    """Any failure of lossd. `code` is the name of its gRPC status, in lower case."""

    code = "internal"

    def __init__(self, *args: object) -> None:
        super().__init__(*(_shorten(arg) if isinstance(arg, str) else arg for arg in args))


class InvalidArgumentError(Error, ValueError):
    """A refused argument. The message names it, what came and what was wanted."""

    code = "invalid_argument"


class LossdWarning(UserWarning):
    """An option or input was accepted but does not do what its presence suggests."""


class BadStepWarning(LossdWarning):
    """A step in this process had a non-finite value or an extreme importance ratio."""


def number_of(error: Exception) -> int:
    """The core's code for an exception. One that is not lossd's is an internal error."""
    numbers = {name: number for number, name in _CODES.items()}
    return numbers.get(error.code if isinstance(error, Error) else Error.code, 13)


def from_core(number: int, message: bytes) -> Error:
    """The exception for an error of the C++ core."""
    code = _CODES.get(number, Error.code)
    kind = InvalidArgumentError if code == InvalidArgumentError.code else Error
    error = kind(message.decode(errors="replace"))
    error.code = code
    return error
