"""Tool patterns on the atlas, compiled from its questions and answers alone."""

from functools import partial

import dspy
from shared.common import GRANITE, Journal, open_model, parser, scored, shuffled
from shared.recording import compiled, recorded

import stratagem as sg
from stratagem.data import atlas

TASK, METRIC, TRAIN = "question -> answer: int", sg.metrics.exact_match, 24
FOR_LONG_RUNS = 20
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
        search = sg.DemoSearch(METRIC, budget=sg.Budget(calls=args.calls))
        agent, found = compiled(search, agent, trainset=train)
    if stage == "as given" or name == "PlanAndExecute":
        test = test[:FOR_LONG_RUNS]
    with recorded():
        return scored(agent, test, METRIC, show=args.dev) | found


def pattern_search(train, test, args):
    search = sg.PatternSearch(METRIC, tools=TOOLS, budget=sg.Budget(calls=args.calls))
    agent, found = compiled(search, TASK, trainset=train)
    with recorded():
        return scored(agent, test, METRIC) | found


def main():
    flags = parser(__doc__, GRANITE, data=False)
    flags.add_argument("--agents", nargs="*", choices=AGENTS, default=list(AGENTS))
    flags.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    flags.add_argument("--calls", type=int, default=400, help="for each compile")
    flags.add_argument("--pattern-search", action="store_true", help="run that too")
    flags.add_argument("--dev", action="store_true", help="print the runs on training questions")
    args, examples = flags.parse_args(), shuffled(WORLD.examples)
    train, test = examples[:TRAIN], examples[TRAIN:]
    journal = Journal("cold_start")
    with dspy.context(lm=open_model(args, max_tokens=400, seed=0)):
        for name in args.agents:
            for stage in args.stages:
                if args.dev:
                    print(measure(name, stage, train[:18], train[18:], args))
                else:
                    run = partial(measure, name, stage, train, test, args)
                    journal.once(run, model=args.model, program=name, stage=stage)
        if args.pattern_search:
            run = partial(pattern_search, train, test, args)
            journal.once(run, model=args.model, program="PatternSearch", stage="compiled")


if __name__ == "__main__":
    main()
