"""The one kind of error that is shown without a traceback."""


class UserError(Exception):
    """Something the operator or the client can put right. The message names the cause, in one line."""
