"""The public tasks on which patterns are compared, each with the programs that suit it."""

import random
import re
from typing import Literal, NamedTuple

import dspy
from shared.common import examples_of, rows

import stratagem as sg

WORD_PROBLEM = dspy.Signature("question -> answer: float")
QUESTION = dspy.Signature("question -> answer", "Answer in as few words as possible.")


class Deduce(dspy.Signature):
    """Work out the order of the objects, and choose the option that is true."""

    question: str = dspy.InputField()
    answer: Literal["(A)", "(B)", "(C)"] = dspy.OutputField()


class Task(NamedTuple):
    examples: list  # The first 100 are for figures, and the next 100 for tuning.
    metric: object
    programs: dict


def in_order(path):
    """Shuffled. Demos are made of the rows from 200 on."""
    random.Random(0).shuffle(listed := rows(path))
    return listed


def svamp(data):
    """Every program has the same four demos, one for each operation, from the gold equations."""
    listed = in_order(data / "svamp" / "test.jsonl")
    examples, task = examples_of(WORD_PROBLEM, listed[:200]), WORD_PROBLEM
    kinds = ("Subtraction", "Multiplication", "Addition", "Common-Division")
    shown = [next(row for row in listed[200:] if row["type"] == kind) for kind in kinds]
    tooled = {"tools": [sg.calculator], "demos": list(map(calculated, shown))}
    judged = {"evaluator": sg.oracle(examples, sg.metrics.numeric), "budget": sg.Budget(calls=8)}
    thinker = with_written_demos(sg.ChainOfThought(task), shown)
    programs = {
        "ChainOfThought": thinker,
        "SelfConsistency": with_written_demos(sg.SelfConsistency(task), shown),
        "PlanAndSolve, PS": with_written_demos(sg.PlanAndSolve(task, plus=False), shown),
        "PlanAndSolve, PS+": with_written_demos(sg.PlanAndSolve(task), shown),
        "ReAct": sg.ReAct(task, **tooled),
        "ReWOO": sg.ReWOO(task, **tooled),
        "LLMCompiler": sg.LLMCompiler(task, **tooled),
        "PlanAndExecute": sg.PlanAndExecute(task, **tooled),
        "SelfRefine": sg.SelfRefine(thinker, max_rounds=1),
        "Plain retries, with an oracle": sg.Reflexion(thinker, reflect=False, **judged),
        "Reflexion, with an oracle": sg.Reflexion(thinker, **judged),
        "LATS, with an oracle": sg.LATS(task, samples=2, max_depth=3, **tooled, **judged),
    }
    return Task(examples, sg.metrics.numeric, programs)


def expression(row):
    return re.sub(r"\.0\b", "", row["equation"])[1:-1].strip().replace("( ", "(").replace(" )", ")")


def calculated(row):
    step = {"tool": "calculator", "args": {"expression": expression(row)}, "result": row["answer"]}
    return sg.Worked(
        inputs={"question": row["question"]},
        steps=[step | {"purpose": f"Work out {expression(row)}."}],
        outputs={"answer": float(row["answer"])},
    )


def with_written_demos(pattern, shown):
    (role,) = pattern.predictors()
    for row in shown:
        sum_ = f"{expression(row)} = {row['answer']}"
        fields = {"variables": re.findall(r"\d+ \w+", row["question"]), "reasoning": sum_}
        fields |= {"plan": [f"Work out {expression(row)}."], "working": sum_}
        role.demos.append(role.demo(calculated(row).fields, **fields))
    return pattern


def hotpotqa(data):
    """Bridge and comparison questions take turns. Two demos search for the supporting titles."""
    pages = {row["title"]: row["text"] for row in rows(data / "hotpotqa" / "corpus.jsonl")}
    listed = in_order(data / "hotpotqa" / "questions.jsonl")
    kinds = [[row for row in listed if row["type"] == kind] for kind in ("bridge", "comparison")]
    listed = [row for pair in zip(*kinds, strict=False) for row in pair]

    def searched(row):
        steps = [
            {"tool": "search", "args": {"query": title}, "result": f"{title}: {pages[title]}"}
            | {"purpose": f"Look up {title}."}
            for title in row["supporting_titles"]
        ]
        inputs, outputs = {"question": row["question"]}, {"answer": row["answer"]}
        return sg.Worked(inputs=inputs, steps=steps, outputs=outputs)

    def length(row):
        return sum(len(pages[title]) for title in row["supporting_titles"])

    shown = [min(listed[start::2], key=length) for start in (200, 201)]
    tooled = {"tools": [sg.document_search(pages, k=1)], "demos": list(map(searched, shown))}
    programs = {
        "ChainOfThought": sg.ChainOfThought(QUESTION),
        "ReAct": sg.ReAct(QUESTION, max_steps=4, **tooled),
        "LLMCompiler": sg.LLMCompiler(QUESTION, max_steps=4, max_replans=1, **tooled),
    }
    return Task(examples_of(QUESTION, listed[:200]), sg.metrics.exact_match, programs)


def bbh(data):
    listed = in_order(data / "bbh" / "logical_deduction_three_objects.jsonl")
    examples = examples_of(Deduce, listed)
    programs = {
        "ZeroShot": sg.ZeroShot(Deduce),
        "FewShot": sg.FewShot(Deduce, demos=examples[200:204]),
        "ChainOfThought": sg.ChainOfThought(Deduce),
        "SelfDiscover": sg.SelfDiscover(Deduce),
    }
    return Task(examples[:200], sg.metrics.exact_match, programs)


TASKS = {"svamp": svamp, "hotpotqa": hotpotqa, "bbh": bbh}
