"""Answer questions about an invented archipelago with a plan of tool calls, and watch the run.

python examples/atlas.py [MODEL]
"""

import sys

import dspy

import stratagem as sg
from stratagem.data import atlas


def main(lm):
    world = atlas()
    agent = sg.LLMCompiler(
        "question -> answer: int",
        tools=[world.look_up, sg.calculator],
        demos=world.solutions[3::-1],  # The longest first: a small model imitates the last.
        max_steps=5,
        budget=sg.Budget(calls=6),
    )
    for example in world.examples[12:16]:
        print(example.question)
        with dspy.context(lm=lm):
            steps = sg.watch(agent, question=example.question)
        for step in steps:
            if isinstance(step, sg.ToolStep):
                print(f"  {step.role}({step.args}) -> {step.observation}")
        print(f"  answer: {steps.result.answer} (the atlas says {example.answer})")


if __name__ == "__main__":
    main(sg.local(*sys.argv[1:2]))
