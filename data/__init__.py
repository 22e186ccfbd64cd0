"""Labelled examples: reading them from files, splitting them, and the bundled sets."""

from stratagem.data.archipelago import atlas
from stratagem.data.bundled import tickets

__all__ = ["atlas", "tickets"]
