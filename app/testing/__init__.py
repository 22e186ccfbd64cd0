"""Test your own patterns and programs without a model, a key or a network."""

from stratagem.testing.contract import PatternContract
from stratagem.testing.scripted import Call, Reply, ScriptedModel

__all__ = ["Call", "PatternContract", "Reply", "ScriptedModel"]
