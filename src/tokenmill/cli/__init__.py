"""The `tokenmill` command."""

from tokenmill.cli.command import main

__all__ = ["main"]
