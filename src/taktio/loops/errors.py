"""What goes wrong with a loop, as against with one of its items."""


class LoopError(ValueError):
    """A loop's definition, its contract or its stored state cannot be used as asked."""


class Failed(Exception):
    """A command, an action or an intake did not do its job. The message is the evidence."""


def in_words(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    speaks_for_itself = type(error).__module__.startswith("taktio")
    return str(error) if speaks_for_itself else f"{type(error).__name__}: {error}".removesuffix(": ")
