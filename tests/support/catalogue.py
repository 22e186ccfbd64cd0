"""Every built-in pattern on one task, and replies that lead each through its loop to 42."""

from dataclasses import dataclass, field

from dspy import lm15

import stratagem as sg
from stratagem.testing import Call
from support.agents import add, call, step

TASK = "question -> answer: int"


def is_42(inputs, prediction):
    return prediction.answer == 42


@dataclass
class Entry:
    pattern: type
    supplies: dict = field(default_factory=dict)

    def make(self, task=TASK, **options):
        if self.pattern is sg.Cascade:
            cheap = sg.SelfConsistency(task, samples=1)
            return sg.Cascade(cheap, **{"then": sg.ZeroShot(task), "threshold": 1.01} | options)
        return self.pattern(task, **self.supplies | options)


TOOLS, CHECK = {"tools": [add]}, {"evaluator": is_42}
PATTERNS = {
    entry.pattern.pattern_name: entry
    for entry in (
        *map(Entry, (sg.ZeroShot, sg.FewShot, sg.ChainOfThought, sg.SelfConsistency)),
        *map(Entry, (sg.Classifier, sg.Cascade)),
        *map(Entry, (sg.PlanAndSolve, sg.SelfRefine, sg.SelfDiscover)),
        *(Entry(kind, TOOLS) for kind in (sg.ReAct, sg.PlanAndExecute, sg.ReWOO, sg.LLMCompiler)),
        Entry(sg.CodeAct, TOOLS),
        *(Entry(kind, TOOLS | CHECK) for kind in (sg.Reflexion, sg.LATS)),
    )
}


def reply_to(request):
    reply = _answered(request.valid_reply())
    has_result = any(text.startswith("Result") for _, text in request.messages[-5:])
    if "action" in reply and not has_result:
        reply["action"] = [call("add", a=40, b=2)]
    elif list(reply) == ["code"]:
        reply["code"] = "final_answer(add(40, 2))"
    elif list(reply) == ["plan"]:
        in_words = '"tool"' not in request.messages[0][1]
        reply["plan"] = ["Add."] if in_words else [step(1, "add", a=40, b=2)]
    return reply


def server_reply(body):
    system, *turns = body["messages"]
    messages = tuple(getattr(lm15.Message, turn["role"])(turn["content"]) for turn in turns)
    schema = body.get("response_format", {}).get("json_schema")
    config = lm15.Config(response_format=schema and {"type": "json_schema", **schema})
    return reply_to(Call(lm15.Request("m", messages, system=system["content"], config=config)))


def _answered(value):
    if not isinstance(value, dict):
        return value
    known = {"answer": 42, "met": True}
    return {key: known.get(key) or _answered(item) for key, item in value.items()}
