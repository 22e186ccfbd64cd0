"""Agent patterns as DSPy modules, and a compiler that tunes them on a small labelled set."""

from stratagem.artifact.loading import load
from stratagem.artifact.saving import save
from stratagem.data.reading import read_examples
from stratagem.modules.cascade import Cascade
from stratagem.modules.chain_of_thought import ChainOfThought
from stratagem.modules.classifier import Classifier
from stratagem.modules.code_act import CodeAct
from stratagem.modules.few_shot import FewShot
from stratagem.modules.lats import LATS
from stratagem.modules.llm_compiler import LLMCompiler
from stratagem.modules.plan_and_execute import PlanAndExecute
from stratagem.modules.plan_and_solve import PlanAndSolve
from stratagem.modules.react import ReAct
from stratagem.modules.reflexion import Reflexion
from stratagem.modules.rewoo import ReWOO
from stratagem.modules.self_consistency import SelfConsistency
from stratagem.modules.self_discover import SelfDiscover
from stratagem.modules.self_refine import SelfRefine
from stratagem.modules.zero_shot import ZeroShot
from stratagem.optimizers.proposing.demo_search import DemoSearch
from stratagem.optimizers.proposing.instruction_search import InstructionSearch
from stratagem.optimizers.proposing.pattern_search import PatternSearch
from stratagem.optimizers.proposing.structure_search import StructureSearch
from stratagem.optimizers.scoring import metrics
from stratagem.optimizers.scoring.evaluation import evaluate
from stratagem.optimizers.scoring.oracle import oracle
from stratagem.report.page import write_report
from stratagem.runtime.adapter.lean import LeanAdapter
from stratagem.runtime.authoring.judging import Evaluator
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.authoring.planning import PlanningPattern
from stratagem.runtime.authoring.resuming import aresume, resume
from stratagem.runtime.authoring.unit_tests import unit_tests
from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.budget.budget import Budget
from stratagem.runtime.common.errors import (
    ApprovalNeeded,
    BudgetExceededError,
    InputError,
    ModelError,
    ReplyError,
    StratagemError,
)
from stratagem.runtime.common.record import (
    CodeStep,
    ModelStep,
    Node,
    PlanRecord,
    RunRecord,
    Step,
    ToolStep,
    TreeRecord,
    Usage,
    Verdict,
)
from stratagem.runtime.models.embedded.embedder import local_embedder
from stratagem.runtime.models.embedded.local import local
from stratagem.runtime.models.server.connect import connect
from stratagem.runtime.requests.deltas import Delta
from stratagem.runtime.run.role import Role
from stratagem.runtime.run.run import Run
from stratagem.runtime.run.watching import stream, watch
from stratagem.runtime.tools.calculator import calculator
from stratagem.runtime.tools.documents import document_search
from stratagem.runtime.tools.mcp import mcp_tools
from stratagem.runtime.tools.provided import Provided, provide
from stratagem.runtime.tools.python import python
from stratagem.runtime.tools.tool import Tool
from stratagem.runtime.tools.toolbox import Toolbox

__all__ = [
    "LATS",
    "ApprovalNeeded",
    "Budget",
    "BudgetExceededError",
    "Cascade",
    "ChainOfThought",
    "Classifier",
    "CodeAct",
    "CodeStep",
    "Delta",
    "DemoSearch",
    "Evaluator",
    "FewShot",
    "InputError",
    "InstructionSearch",
    "LLMCompiler",
    "LeanAdapter",
    "ModelError",
    "ModelStep",
    "Node",
    "Pattern",
    "PatternSearch",
    "PlanAndExecute",
    "PlanAndSolve",
    "PlanRecord",
    "PlanningPattern",
    "Provided",
    "ReAct",
    "ReWOO",
    "Reflexion",
    "ReplyError",
    "Role",
    "Run",
    "RunRecord",
    "SelfConsistency",
    "SelfDiscover",
    "SelfRefine",
    "Step",
    "StratagemError",
    "StructureSearch",
    "Tool",
    "ToolStep",
    "Toolbox",
    "TreeRecord",
    "Usage",
    "Verdict",
    "Worked",
    "ZeroShot",
    "aresume",
    "calculator",
    "connect",
    "document_search",
    "evaluate",
    "load",
    "local",
    "local_embedder",
    "mcp_tools",
    "metrics",
    "oracle",
    "provide",
    "python",
    "read_examples",
    "resume",
    "save",
    "stream",
    "unit_tests",
    "watch",
    "write_report",
]
