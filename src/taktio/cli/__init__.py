"""The `taktio` command."""

from taktio.cli.commands import main

__all__ = ["main"]
