"""Tool patterns on the atlas, compiled from its questions and answers alone.
Goes on if interrupted."""

from functools import partial

import dspy
from common import GRANITE, SCRATCH, Journal, open_model, parser, scored, shuffled

import stratagem as sg
from stratagem.data import atlas

TASK, METRIC, TRAIN = "question -> answer: int", sg.metrics.exact_match, 24
WORLD = atlas()
TOOLS = [WORLD.look_up, sg.calculator]
AGENTS = {
    "ReAct": partial(sg.ReAct, max_steps=6),
    "ReWOO": partial(sg.ReWOO, max_steps=6, model_tool=False),
    "LLMCompiler": partial(sg.LLMCompiler, max_steps=6, max_replans=1),
    "PlanAndExecute": partial(sg.PlanAndExecute, max_steps=6, max_turns=2),
    "CodeAct": partial(sg.CodeAct, max_steps=3),
}
STAGES = ("compiled", "written demos", "as given")


def written_demos(train):
    """The atlas's own solutions, one for each kind of training question, the longest first."""
    asked = {example.question for example in train}
    own = [worked for worked in WORLD.solutions if worked.inputs["question"] in asked]
    by_kind = {tuple(step.args.get("fact") for step in worked.steps): worked for worked in own}
    return sorted(by_kind.values(), key=lambda worked: -len(worked.steps))


def measure(name, stage, train, test, args):
    demos = written_demos(train) if stage == "written demos" else ()
    agent, found = AGENTS[name](TASK, tools=TOOLS, demos=demos), {}
    if stage == "compiled":
        budget = sg.Budget(calls=args.calls)
        search = sg.DemoSearch(METRIC, budget=budget, storage=SCRATCH / "searches.db")
        agent = search.compile(agent, trainset=train)
        print(search.report)
        found = {"chosen": search.report.chosen, "calls_to_compile": search.report.usage.calls}
    return scored(agent, test, METRIC, show=args.dev) | found


def main():
    flags = parser(__doc__, GRANITE, data=False)
    flags.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    flags.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    flags.add_argument("--calls", type=int, default=400, help="for each compile")
    flags.add_argument("--dev", action="store_true", help="print the runs on training questions")
    args, examples = flags.parse_args(), shuffled(WORLD.examples)
    train, test = examples[:TRAIN], examples[TRAIN:]
    journal = Journal("cold_start")
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with dspy.context(lm=open_model(args, max_tokens=400)):
        for name in args.agents:
            for stage in args.stages:
                if args.dev:
                    print(measure(name, stage, train[:18], train[18:], args))
                else:
                    run = partial(measure, name, stage, train, test, args)
                    journal.once(run, model=args.model, program=name, stage=stage)


if __name__ == "__main__":
    main()
