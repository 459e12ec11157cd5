"""The errors that are shown without a traceback."""


class UserError(Exception):
    """Something the operator or the client can put right. The message names the cause, in one line."""


class InvalidRequest(UserError):
    """A request that can't be answered. `param` is the field to blame, and `code` names the fault for programs."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


def context_overflow(limit: int, excess: str, param: str) -> InvalidRequest:
    """The error for a request that is too long. Gateways match on its wording, as well as on its code."""
    message = f"This model's maximum context length is {limit} tokens, but {excess}."
    return InvalidRequest(message, param, "context_length_exceeded")
