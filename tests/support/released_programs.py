"""The programs that release b15305b compiled, and a record of how a program behaves.

Run as a script under that release, this wrote `tests/compatibility/compiled/`. Those files are
never written again.
"""

import json
import sys
import tempfile
from pathlib import Path

import dspy

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import add
from support.sorting import LABELS, TASK, WordEmbedder, example, rows, truth

TEXTS = ["about mango 1", "about heron 22", "about something 333", "a dog on a beach 4", "苹果 5"]
SUPPLIES = {"code-act": {"tools": [add]}, "classifier-embedder": {"embedder": WordEmbedder()}}


def both_labels(text):
    return [label for label in LABELS if label in (truth(text), truth(text + "0"))]


def reply_to(call):
    if "final_answer" in call.text:  # It adds correctly only when it has a demo.
        terms = f"a={call.last.split()[-1]}, b={int(len(call.messages) > 2)}"
        return f"```python\nfinal_answer(add({terms}))\n```"
    if "labels" in call.outputs:
        return {"labels": both_labels(call.last)}
    return {"label": truth(call.last)}


def behaviour(program):
    """The answer, the confidence and the prompts for each of `TEXTS`."""
    found = []
    for text in TEXTS:
        with dspy.context(lm=(lm := ScriptedModel(reply_to))):
            out = program(text=text)
        found.append(
            {
                "outputs": dict(out),
                "confidence": out.run.confidence and round(out.run.confidence, 4),
                "unsure": out.run.unsure,
                "prompts": [[list(message) for message in call.messages] for call in lm.calls],
            }
        )
    return found


def students():
    """Each with its training set and the options of its search."""
    mixed, promise = rows(90, plain=0.7), {"min_accuracy": 0.85}
    tagged = [
        dspy.Example(text=row.text, labels=both_labels(row.text)).with_inputs("text")
        for row in rows(40)
    ]
    sums = [example(text=f"One more than {n}", label=n + 1) for n in range(20)]
    step = {"purpose": "Add one.", "tool": "add", "args": {"a": 70, "b": 1}, "result": 71}
    worked = sg.Worked(inputs={"text": "One more than 70"}, steps=[step], outputs={"label": 71})
    tags = "text -> labels: list[Literal['fruit', 'tool', 'bird']]"

    def cascade():
        cheap = sg.Classifier(TASK)
        cheap.set_lm(ScriptedModel(lambda call: {"label": "fruit"}))
        return sg.Cascade(cheap, then=sg.FewShot(TASK))

    return {
        "classifier-min-accuracy": (sg.Classifier(TASK), mixed, promise),
        "classifier-embedder": (sg.Classifier(TASK, embedder=WordEmbedder()), mixed, {}),
        "classifier-multi-label": (sg.Classifier(tags), tagged, {}),
        "cascade-threshold": (cascade(), mixed, {}),
        "cascade-min-accuracy": (cascade(), rows(160, plain=0.7), promise),
        "code-act": (sg.CodeAct("text -> label: int", tools=[add], demos=[worked]), sums, {}),
    }


def write(folder):
    folder.mkdir()
    for name, (student, trainset, options) in students().items():
        with tempfile.TemporaryDirectory() as scratch, dspy.context(lm=ScriptedModel(reply_to)):
            options = {"budget": sg.Budget(calls=400), "storage": f"{scratch}/s.db", **options}
            search = sg.DemoSearch(sg.metrics.exact_match, **options)
            program = search.compile(student, trainset=trainset)
        for role in program.predictors():
            role.lm = None
        sg.save(program, file := folder / f"{name}.json")
        found = behaviour(sg.load(file, **SUPPLIES.get(name, {})))
        text = json.dumps(found, indent=1, ensure_ascii=False) + "\n"
        file.with_suffix(".expected").write_text(text, "utf-8")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
