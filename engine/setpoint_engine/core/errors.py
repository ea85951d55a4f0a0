"""Errors that a person can fix. Their messages are written to be shown as they are."""

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"  # OpenAI's code, on which clients shorten a history


class SettingError(ValueError):
    """A wrong knob, flag or model."""


class RequestError(ValueError):
    """A request that can't be served, however long it waits."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
