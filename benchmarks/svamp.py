"""Every tool and planning pattern on SVAMP with the calculator, each with the same four demos."""

import random
import re

import dspy
from common import open_model, parser, record, rows

import stratagem as sg

TASK = "question -> answer: float"

flags = parser(__doc__, "HuggingFaceTB/SmolLM2-1.7B-Instruct")
flags.add_argument("-n", type=int, default=20, help="problems")
flags.add_argument("--only", nargs="+", help="some of the patterns; nothing is then recorded")
flags.add_argument("--dev", action="store_true", help="other problems, printed, to read replies")
args = flags.parse_args()

problems = rows(args.data / "svamp" / "test.jsonl")
random.Random(0).shuffle(problems)
test, dev, rest = problems[: args.n], problems[100 : 100 + args.n], problems[200:]
# One demo for each operation, made from the gold equation.
kinds = ("Subtraction", "Multiplication", "Addition", "Common-Division")
shown = [next(row for row in rest if row["type"] == kind) for kind in kinds]


def expression(row):
    return re.sub(r"\.0\b", "", row["equation"])[1:-1].strip().replace("( ", "(").replace(" )", ")")


def worked(row):
    step = {"tool": "calculator", "args": {"expression": expression(row)}, "result": row["answer"]}
    return sg.Worked(
        inputs={"question": row["question"]},
        steps=[step | {"purpose": f"Work out {expression(row)}."}],
        outputs={"answer": float(row["answer"])},
    )


def with_written_demos(pattern):
    (role,) = pattern.predictors()
    for row in shown:
        sum_ = f"{expression(row)} = {row['answer']}"
        fields = {"variables": re.findall(r"\d+ \w+", row["question"]), "reasoning": sum_}
        fields |= {"plan": [f"Work out {expression(row)}."], "working": sum_}
        role.demos.append(role.demo(worked(row).fields, **fields))
    return pattern


def came_from_the_tool(prediction):
    results = [
        step.result
        for step in sg.Worked.from_run(prediction.run).steps
        if step.tool == "calculator"
    ]
    return any(abs(float(result) - prediction.answer) < 0.01 for result in results)


tooled = {"tools": [sg.calculator], "demos": list(map(worked, shown))}
patterns = {
    "ChainOfThought": with_written_demos(sg.ChainOfThought(TASK)),
    "SelfConsistency": with_written_demos(sg.SelfConsistency(TASK)),
    "PS": with_written_demos(sg.PlanAndSolve(TASK, plus=False)),
    "PS+": with_written_demos(sg.PlanAndSolve(TASK)),
    "ReAct": sg.ReAct(TASK, **tooled),
    "ReWOO": sg.ReWOO(TASK, **tooled),
    "LLMCompiler": sg.LLMCompiler(TASK, **tooled),
    "PlanAndExecute": sg.PlanAndExecute(TASK, **tooled),
}
examples = [
    dspy.Example(question=row["question"], answer=row["answer"]).with_inputs("question")
    for row in (dev if args.dev else test)
]
dspy.configure(lm=open_model(args, max_tokens=400))

results = {}
for name in args.only or patterns:
    result = sg.evaluate(patterns[name], examples, metric=sg.metrics.numeric, progress=True)
    answers = [outcome.prediction for outcome in result.outcomes if outcome.prediction]
    results[name] = {
        "typed": sum(isinstance(out.answer, float) for out in answers),
        "finished": sum(out.run.stop_reason == "finished" for out in answers),
        "from_the_tool": sum(map(came_from_the_tool, answers)),
        "score": str(result.score),
        "calls": round(result.usage.calls / args.n, 1),
        "tokens": round(result.usage.tokens / args.n),
        "seconds": round(sum(outcome.seconds for outcome in result.outcomes) / args.n, 1),
    }
    print(name, results[name], flush=True)
    for outcome in result.outcomes if args.dev else ():
        print(outcome.example.question, outcome.example.answer, outcome.error or "")
        for step in (outcome.prediction or outcome.error).run.steps:
            print("   ", step.role, getattr(step, "outputs", None) or getattr(step, "result", ""))
if not (args.only or args.dev):
    record("svamp", {"model": args.model, "n": args.n, "patterns": results})
