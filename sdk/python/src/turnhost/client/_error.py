"""The one error that the client raises."""

from collections.abc import Sequence

from .api import Remedy


class TurnhostError(Exception):
    """A refusal of the server's, or a failure to reach or start one.

    `code` is one of the server's error codes, or `unreachable`. `status` is the HTTP status, if any.
    """

    def __init__(
        self, code: str, message: str, status: int | None = None, remedies: Sequence[Remedy] = ()
    ) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.status = status
        self.remedies = list(remedies)

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"
