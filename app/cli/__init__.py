"""The `stratagem` command."""

from stratagem.cli.app import main

__all__ = ["main"]
