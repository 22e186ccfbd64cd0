"""The types that patterns exchange with a model, and each role's own signature."""

from stratagem.signatures.plans import Evidence, Join, Plan, PlanStep, Ref
from stratagem.signatures.react import Thought
from stratagem.signatures.turns import ToolCall, Turn

__all__ = ["Evidence", "Join", "Plan", "PlanStep", "Ref", "Thought", "ToolCall", "Turn"]
