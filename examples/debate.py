"""A debate between several agents (Du et al., arXiv 2305.14325), as a pattern of your own.

stratagem compile questions.csv --signature "question -> answer" \
    --pattern examples/debate.py -o debate.json
"""

import dspy

import stratagem as sg


class Argue(dspy.Signature):
    """Make a short case for your answer. Weigh the others' cases, and give way to a better one."""

    others: list[str] = dspy.InputField()
    case: str = dspy.OutputField()


class Decide(dspy.Signature):
    """Several agents have debated this. Give the answer that has the best case."""

    cases: list[str] = dspy.InputField()


class Debate(sg.Pattern, name="debate"):
    def __init__(self, signature, *, agents=3, rounds=2, budget=None):
        super().__init__(signature, budget=budget)
        self.rounds = rounds
        self.agents = [sg.Role(self.signature, Argue, answers=True) for _ in range(agents)]
        self.judge = sg.Role(self.signature, Decide, answers=True)

    async def solve(self, run):
        async def speak(agent):
            others = [case for speaker, case in cases.items() if speaker is not agent]
            with run.branch(fresh=True):
                return agent, await run.ask(agent, others=others)

        replies, cases = {}, {}
        async with run.reserve(calls=1, findings=cases):
            for _ in range(self.rounds):
                replies.update(await run.survivors(*map(speak, self.agents)))
                cases.update({a: f"{r.case} So: {run.outputs(r)}" for a, r in replies.items()})
        decision = await run.ask(self.judge, cases=list(cases.values()))
        # Only those who ended up on the winning side can become demos.
        run.keep(*(r for r in replies.values() if run.outputs(r) == run.outputs(decision)))
        return decision
