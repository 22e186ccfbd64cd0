"""All that a pattern is written with. The built-in patterns import nothing else of the runtime.

`docs/guides/write-a-pattern.md` shows how to begin.
"""

from stratagem.runtime.authoring.attempts import Attempt, Attempts
from stratagem.runtime.authoring.interpreter import Interpreter
from stratagem.runtime.authoring.judging import Evaluator
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.authoring.planning import PlanningPattern
from stratagem.runtime.authoring.retriever import Retrieval, Retriever
from stratagem.runtime.authoring.task_view import Task
from stratagem.runtime.authoring.tree import Tree
from stratagem.runtime.authoring.tuned import Tunable, Tuned
from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.budget import Budget
from stratagem.runtime.core.checks import check_count, check_number
from stratagem.runtime.core.errors import (
    ApprovalNeeded,
    BudgetExceededError,
    InputError,
    ReplyError,
)
from stratagem.runtime.core.loops import Once
from stratagem.runtime.core.record import (
    CodeStep,
    Node,
    Result,
    RunRecord,
    Step,
    ToolStep,
    TreeRecord,
    Verdict,
)
from stratagem.runtime.core.stop_reason import StopReason
from stratagem.runtime.core.task import SignatureLike
from stratagem.runtime.core.text import bulleted, fold, readable, words
from stratagem.runtime.retrieval.documents import Documents
from stratagem.runtime.retrieval.index import Index
from stratagem.runtime.retrieval.near_duplicates import group_rows
from stratagem.runtime.retrieval.vectors import embed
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
    "Documents",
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
    "Retrieval",
    "Retriever",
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
    "Tunable",
    "Tuned",
    "Verdict",
    "Worked",
    "bulleted",
    "check_count",
    "check_number",
    "embed",
    "fold",
    "group_rows",
    "readable",
    "words",
]
