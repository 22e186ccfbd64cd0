"""What a dry run expects, beside what the other benchmarks' compiles spent. Needs no model."""

import cold_start
import compiling
import extracting
import instructions
import word_problems
from shared.common import Journal, banking, classifying, examples_of, parser, record, shuffled

import stratagem as sg


def compared(search, student, train, calls, tokens):
    _, expected = search._plan(student, train)
    return {"calls": [expected.calls, calls], "tokens": [expected.tokens, tokens]}


def beside(search, student, train, line):
    return compared(search, student, train, line["calls_to_compile"], line["tokens_to_compile"])


def on_banking(data):
    journal = Journal("compiling")
    for line in journal.find(optimizer=compiling.OURS):
        labels, seed = compiling.labels_for(data, line["labels"]), line["seed"]
        (mipro,) = journal.find(labels=len(labels), seed=seed, optimizer=compiling.MIPRO)
        task, budget = classifying(labels), sg.Budget(calls=mipro["calls"] // 4)
        train = examples_of(task, banking(data, "train", seed, labels)[: compiling.TRAIN])
        search = sg.DemoSearch(compiling.METRIC, budget=budget, seed=seed)
        figures = compared(search, sg.FewShot(task), train, line["calls"], line["tokens"])
        yield f"FewShot, banking77, {len(labels)} labels", figures


def on_the_others(data):
    """The budgets are those of the commands in the manual."""
    train, _, _ = word_problems.parts("svamp", data)
    search = sg.DemoSearch(word_problems.METRIC, budget=sg.Budget(calls=100), max_demos=8)
    for line in Journal("word_problems").find(task="svamp", stage="compiled"):
        name = line["program"]
        yield f"{name}, SVAMP", beside(search, word_problems.PROGRAMS[name], train, line)

    train = shuffled(cold_start.WORLD.examples)[: cold_start.TRAIN]
    search = sg.DemoSearch(cold_start.METRIC, budget=sg.Budget(calls=400))
    agent = cold_start.AGENTS["PlanAndExecute"](cold_start.TASK, tools=cold_start.TOOLS)
    for line in Journal("cold_start").find(program="PlanAndExecute", stage="compiled"):
        yield "PlanAndExecute, the atlas", beside(search, agent, train, line)

    task, train, _ = extracting.read(data)
    search = sg.DemoSearch(extracting.METRIC, budget=sg.Budget(calls=120))
    for line in Journal("extracting").find(program="DemoSearch"):
        yield "FewShot, slots", beside(search, sg.FewShot(task), train, line)

    train, _ = instructions.read(data)
    search = sg.InstructionSearch(instructions.metric, budget=sg.Budget(calls=150))
    program = sg.ZeroShot(instructions.Inference)
    for line in Journal("instructions").find(program="InstructionSearch"):
        yield "InstructionSearch, SNLI", beside(search, program, train, line)


if __name__ == "__main__":
    data = parser(__doc__).parse_args().data
    record("estimates", dict([*on_banking(data), *on_the_others(data)]))
