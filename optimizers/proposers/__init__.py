"""The built-in proposers. They alone among the optimizer's parts know the patterns."""

from typing import Any

import dspy

from stratagem.modules.few_shot import FewShot
from stratagem.optimizers.proposers.cascade import ThresholdProposer
from stratagem.optimizers.proposers.classifier.proposer import ClassifierProposer
from stratagem.optimizers.proposers.confidence import ConfidenceProposer, with_retrieval
from stratagem.optimizers.proposers.demos import DemoProposer
from stratagem.optimizers.proposers.instructions import InstructionProposer
from stratagem.optimizers.proposers.options import OptionProposer
from stratagem.optimizers.proposers.pattern import PatternProposer
from stratagem.optimizers.proposers.retrieval import RetrievalProposer
from stratagem.optimizers.proposers.structure import StructureProposer
from stratagem.optimizers.study import Proposer

__all__ = [
    "ClassifierProposer",
    "ConfidenceProposer",
    "DemoProposer",
    "InstructionProposer",
    "OptionProposer",
    "PatternProposer",
    "RetrievalProposer",
    "StructureProposer",
    "ThresholdProposer",
]


def starting_program(student: Any) -> dspy.Module:
    """The student itself, or a `FewShot` for a signature."""
    return FewShot(student) if isinstance(student, str | dspy.SignatureMeta) else student


def default_proposers(student: Any) -> list[Proposer]:
    """Every built-in proposer. A program keeps its pattern, and a signature has none yet."""
    if isinstance(student, str | dspy.SignatureMeta):
        return [PatternProposer(share=3), InstructionProposer()]
    if (classifier := ClassifierProposer()).cross_validates(student):
        return [classifier]
    proposers = [
        classifier,
        OptionProposer(),
        StructureProposer(),
        DemoProposer(share=2),
        InstructionProposer(),
        ThresholdProposer(),
    ]
    return with_retrieval(proposers, student)
