"""How a command ends."""

OK = 0
FAILED = 1  # Bad usage too.
WAITING = 6  # For a person.
INTERRUPTED = 130
PIPE_CLOSED = 141


class CommandError(Exception):
    """Ends the command with this message on standard error."""

    def __init__(self, message: str, *, code: int = FAILED) -> None:
        super().__init__(message)
        self.code = code
