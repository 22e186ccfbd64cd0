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
        async def speak(agent, others):
            (reply,) = await run.sample(agent, 1, others=others)
            return reply

        replies, cases = [], []
        async with run.reserve(calls=1, findings=cases):
            for _ in range(self.rounds):
                turns = [speak(a, cases[:at] + cases[at + 1 :]) for at, a in enumerate(self.agents)]
                replies = await run.gather(*turns)
                cases[:] = [f"{reply.case} So: {run.outputs(reply)}" for reply in replies]
        decision = await run.ask(self.judge, cases=cases)
        # Only those who ended up on the winning side can become demos.
        run.keep(*(reply for reply in replies if run.outputs(reply) == run.outputs(decision)))
        return decision
