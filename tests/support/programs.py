"""Programs in the shapes that DSPy's documentation teaches, and a model that needs their demos."""

import re

import dspy

import stratagem as sg

TASK = "question -> answer"
NOTES = ["茶壶 is a teapot.", "A kettle boils water.", "Cups come in <b>sets</b> & pairs."]


def search(query: str, k: int = 2) -> list[str]:
    """Find notes."""
    return sorted(NOTES, key=lambda note: (len(note) * len(query)) % 7)[:k]


class Retrieval(dspy.Module):
    def __init__(self, k=2):
        self.k = k
        self.respond = dspy.ChainOfThought("context, question -> answer")

    def forward(self, question):
        return self.respond(context=tuple(search(question, self.k)), question=question)


class Hops(dspy.Module):
    def __init__(self, hops=2):
        self.queries = [dspy.Predict("context, question -> query") for _ in range(hops)]
        self.respond = dspy.Predict("context, question -> answer")

    def forward(self, question):
        context = []
        for write in self.queries:
            context += search(write(context=context, question=question).query)
        return dspy.Prediction(answer=self.respond(context=context, question=question).answer)


class GrowingList(dspy.Module):
    def __init__(self):
        self.note = dspy.Predict("question, notes: list[str] -> found: list[str]")
        self.respond = dspy.Predict("question, notes: list[str] -> answer")

    def forward(self, question):
        notes = []
        for _ in range(2):
            notes += self.note(question=question, notes=notes).found
        return self.respond(question=question, notes=notes)


class Judged(dspy.Module):
    def __init__(self):
        self.draft = dspy.ChainOfThought(TASK)
        self.judge = dspy.Predict("question, answer -> passed: bool")

    def forward(self, question):
        out = self.draft(question=question)
        if self.judge(question=question, answer=out.answer).passed:
            return out
        return self.draft(question=f"{question} Try again.")


class InParallel(dspy.Module):
    def __init__(self):
        self.views = {name: dspy.Predict(f"question -> {name}") for name in ("pro", "con")}
        self.respond = dspy.Predict("question, pro, con -> answer")

    def forward(self, question):
        jobs = [(view, {"question": question}) for view in self.views.values()]
        pro, con = dspy.Parallel(num_threads=2, disable_progress_bar=True)(jobs)
        return self.respond(question=question, pro=pro.pro, con=con.con)


class Mixed(dspy.Module):
    def __init__(self):
        self.stages = {"first": [dspy.Predict("question -> topic")], "last": sg.ZeroShot(TASK)}
        self.repeats = sg.Tunable([1, 2])

    async def aforward(self, question):
        for _ in range(self.repeats.value):
            await self.stages["first"][0].acall(question=question)
        return await self.stages["last"].acall(question=question)

    def forward(self, question):
        for _ in range(self.repeats.value):
            self.stages["first"][0](question=question)
        return self.stages["last"](question=question)


def reward(inputs, prediction):
    return float(prediction.answer != "unsure")


PROGRAMS = {
    "chain of thought": lambda: dspy.ChainOfThought(TASK),
    "retrieval": Retrieval,
    "hops": Hops,
    "growing list": GrowingList,
    "judge": Judged,
    "react": lambda: dspy.ReAct(TASK, tools=[search], max_iters=3),
    "refine": lambda: dspy.Refine(dspy.ChainOfThought(TASK), 2, reward, threshold=1),
    "best of n": lambda: dspy.BestOfN(dspy.ChainOfThought(TASK), 2, reward, threshold=1),
    "parallel": InParallel,
    "lists and dicts": Mixed,
}


def examples(count=24):
    rows = [dspy.Example(question=f"What is item {n}?", answer=f"#{n}") for n in range(count)]
    return [row.with_inputs("question") for row in rows]


def reply(call):
    """Right on even items, and on all once a demo shows an answer."""
    item = int([0, *re.findall(r"What is item (\d+)", call.text)][-1])
    has_demo = any(re.search(rf"#(?!{item}\b)\d", text) for _, text in call.messages[1:])
    answer = f"#{item}" if has_demo or item % 2 == 0 else "unsure"
    if "tool_calls" in call.outputs:
        has_searched = "Turn 1 of" not in call.last
        name, args = ("submit", {"answer": answer}) if has_searched else ("search", {"query": "茶"})
        return {
            "next_thought": "Next.",
            "tool_calls": {"tool_calls": [{"name": name, "args": args}]},
        }
    known = {"answer": answer, "found": [f"note {len(call.last)}"], "passed": True}
    return call.valid_reply(**{name: known[name] for name in call.outputs if name in known})
