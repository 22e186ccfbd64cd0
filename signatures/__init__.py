"""The types that patterns exchange with a model, and each role's own signature."""

from stratagem.signatures.plans import Evidence, Join, Plan, PlanStep, Ref
from stratagem.signatures.react import Thought
from stratagem.signatures.reasoning_modules import REASONING_MODULES
from stratagem.signatures.reflexion import Reflection
from stratagem.signatures.self_discover import ReasoningStructure
from stratagem.signatures.turns import ToolCall, Turn

__all__ = [
    "REASONING_MODULES",
    "Evidence",
    "Join",
    "Plan",
    "PlanStep",
    "ReasoningStructure",
    "Ref",
    "Reflection",
    "Thought",
    "ToolCall",
    "Turn",
]
