"""All that a pattern is written with. The built-in patterns import nothing else of the runtime.

`docs/guides/write-a-pattern.md` shows how to begin.
"""

from stratagem.runtime.authoring.attempts import Attempt, Attempts
from stratagem.runtime.authoring.interpreter import Interpreter
from stratagem.runtime.authoring.judging import Evaluator
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.authoring.planning import PlanningPattern
from stratagem.runtime.authoring.task import Task
from stratagem.runtime.authoring.tree import Tree
from stratagem.runtime.authoring.tuned import Tuned
from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.budget.budget import Budget
from stratagem.runtime.common.checks import check_count, check_number
from stratagem.runtime.common.errors import (
    ApprovalNeeded,
    BudgetExceededError,
    InputError,
    ReplyError,
)
from stratagem.runtime.common.once import Once
from stratagem.runtime.common.record import (
    CodeStep,
    Node,
    Result,
    RunRecord,
    Step,
    ToolStep,
    TreeRecord,
    Verdict,
)
from stratagem.runtime.common.stop_reason import StopReason
from stratagem.runtime.common.task import SignatureLike
from stratagem.runtime.common.text import bulleted, fold, readable, words
from stratagem.runtime.demos.retrieval import Index
from stratagem.runtime.demos.vectors import embed
from stratagem.runtime.run.hooks import Hook
from stratagem.runtime.run.role import Role
from stratagem.runtime.run.run import Run
from stratagem.runtime.tools.toolbox import Toolbox

__all__ = [
    "ApprovalNeeded",
    "Attempt",
    "Attempts",
    "Budget",
    "BudgetExceededError",
    "CodeStep",
    "Evaluator",
    "Hook",
    "Index",
    "InputError",
    "Interpreter",
    "Node",
    "Once",
    "Pattern",
    "PlanningPattern",
    "ReplyError",
    "Result",
    "Role",
    "Run",
    "RunRecord",
    "SignatureLike",
    "Step",
    "StopReason",
    "Task",
    "ToolStep",
    "Toolbox",
    "Tree",
    "TreeRecord",
    "Tuned",
    "Verdict",
    "Worked",
    "bulleted",
    "check_count",
    "check_number",
    "embed",
    "fold",
    "readable",
    "words",
]
