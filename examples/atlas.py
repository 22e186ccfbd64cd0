"""Compile an agent with tools from questions and answers alone, save it, load it, and watch it.

python examples/atlas.py [MODEL]
"""

import sys
from pathlib import Path

import dspy

import stratagem as sg
from stratagem.data import atlas

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"


def main(lm, file=Path("out/atlas.json")):
    world = atlas()  # An invented archipelago, so that no model knows the answers.
    *examples, new = world.examples
    tools = [world.look_up, sg.calculator]
    agent = sg.ReWOO("question -> answer: int", tools=tools, max_steps=6, model_tool=False)
    search = sg.DemoSearch(sg.metrics.exact_match, budget=sg.Budget(calls=60), progress=True)
    file.parent.mkdir(exist_ok=True)
    with dspy.context(lm=lm):
        sg.save(search.compile(agent, trainset=examples), file)
        steps = sg.watch(sg.load(file, tools=tools), question=new.question)
    sg.write_report(search, file.with_suffix(".html"))
    print(search.report, f"Wrote {file}, and its report beside it.\n", new.question, sep="\n")
    for step in steps:
        if isinstance(step, sg.ToolStep):
            print(f"  {step.role}({step.args}) -> {step.observation}")
    print(f"  answer: {steps.result.answer} (the atlas says {new.answer})")


if __name__ == "__main__":
    main(sg.local(*sys.argv[1:2] or [DEFAULT_MODEL], max_tokens=400))
