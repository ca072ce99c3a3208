"""The command."""

from .command import main, parser

__all__ = ["main", "parser"]
