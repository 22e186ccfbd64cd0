"""Tree of thoughts by breadth-first search (Yao et al., arXiv 2305.10601), as your own pattern.

stratagem compile puzzles.csv --signature "puzzle -> answer" \
    --pattern examples/tree_of_thoughts.py --set depth=2 -o tree.json
"""

import dspy

import stratagem as sg


class Propose(dspy.Signature):
    """Add one short step to the reasoning so far."""

    thoughts: list[str] = dspy.InputField()
    thought: str = dspy.OutputField()


class Rate(dspy.Signature):
    """Rate how likely this reasoning is to lead to the right answer."""

    thoughts: list[str] = dspy.InputField()
    rating: int = dspy.OutputField(ge=0, le=10)


class Conclude(dspy.Signature):
    """Finish this reasoning and answer."""

    thoughts: list[str] = dspy.InputField()


class TreeOfThoughts(sg.Pattern, name="tree-of-thoughts"):
    def __init__(self, signature, *, depth=3, samples=3, beam=2, budget=None):
        super().__init__(signature, budget=budget)
        self.depth, self.samples, self.beam = depth, samples, beam
        self.propose = sg.Role(self.signature, Propose)
        self.rate = sg.Role(self.signature, Rate, reviews=True)
        self.conclude = sg.Role(self.signature, Conclude, answers=True)

    async def solve(self, run):
        async def rated(thoughts, replies):
            with run.branch():
                rating = await run.ask(self.rate, thoughts=thoughts)
            return rating.rating, thoughts, [*replies, rating]

        async def children(_, thoughts, replies):
            sampled = await run.sample(self.propose, self.samples, thoughts=thoughts)
            new = {reply.thought: reply for reply in sampled}
            return await run.survivors(*(rated([*thoughts, t], [*replies, new[t]]) for t in new))

        beam = [(0, [], [])]  # A rating, the thoughts so far, and the replies that made them.
        async with run.reserve(calls=1, findings=beam):
            for _ in range(self.depth):
                families = await run.survivors(*(children(*node) for node in beam))
                nodes = [node for family in families for node in family]
                beam[:] = sorted(nodes, key=lambda node: -node[0])[: self.beam]
        _, thoughts, replies = beam[0]
        run.keep(*replies)  # Only the winning path can become demos.
        return await run.ask(self.conclude, thoughts=thoughts)
