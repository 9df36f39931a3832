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


class Error(RuntimeError):
    """Any failure of lossd. `code` is the name of its gRPC status, in lower case."""

    code = "internal"


class InvalidArgumentError(Error, ValueError):
    """A refused argument. The message names it, what came and what was wanted."""

    code = "invalid_argument"


class LossdWarning(UserWarning):
    """An option or input was accepted but does not do what its presence suggests."""


def from_core(number: int, message: bytes) -> Error:
    """The exception for an error of the C++ core."""
    code = _CODES.get(number, Error.code)
    kind = InvalidArgumentError if code == InvalidArgumentError.code else Error
    error = kind(message.decode(errors="replace"))
    error.code = code
    return error
