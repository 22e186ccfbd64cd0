"""Agent patterns as DSPy modules, and a compiler that tunes them on a small labelled set."""

from stratagem.artifact.loading import load
from stratagem.artifact.saving import save
from stratagem.data.reading import read_examples
from stratagem.modules.chain_of_thought import ChainOfThought
from stratagem.modules.few_shot import FewShot
from stratagem.modules.zero_shot import ZeroShot
from stratagem.optimizers import metrics
from stratagem.optimizers.demo_search import DemoSearch
from stratagem.optimizers.evaluation import evaluate
from stratagem.runtime.adapter.lean import LeanAdapter
from stratagem.runtime.budget import Budget
from stratagem.runtime.errors import (
    BudgetExceededError,
    InputError,
    ModelError,
    ReplyError,
    StratagemError,
)
from stratagem.runtime.models.connect import connect
from stratagem.runtime.models.local import local
from stratagem.runtime.pattern import Pattern
from stratagem.runtime.record import ModelStep, RunRecord, Step, Usage
from stratagem.runtime.role import Role
from stratagem.runtime.run import Run

__all__ = [
    "Budget",
    "BudgetExceededError",
    "ChainOfThought",
    "DemoSearch",
    "FewShot",
    "InputError",
    "LeanAdapter",
    "ModelError",
    "ModelStep",
    "Pattern",
    "ReplyError",
    "Role",
    "Run",
    "RunRecord",
    "Step",
    "StratagemError",
    "Usage",
    "ZeroShot",
    "connect",
    "evaluate",
    "load",
    "local",
    "metrics",
    "read_examples",
    "save",
]
