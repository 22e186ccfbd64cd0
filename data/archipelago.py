"""An invented archipelago, with questions whose answers are computed from its facts.

No model can know the answers, so a right one must have come from the tools.
"""

import random
from dataclasses import dataclass
from typing import Any, Literal

import dspy

from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.tools.declarations import read_only

Fact = Literal["capital", "area", "population", "founded", "ferry_to"]

_ISLANDS = ("Brannock", "Corvay", "Dunmarrow", "Eskerry", "Fallowen", "Gantry", "Hespery", "Isklay")
_TOWNS = (
    *("Aldwick", "Bexmouth", "Cullhaven", "Draymere", "Elderquay", "Fennport", "Gullstow"),
    *("Harrowgill", "Inchmoor", "Jettison", "Kelpford", "Larkwater", "Mossby", "Netherby"),
    *("Oysterly", "Pennant"),
)


@dataclass(frozen=True)
class Atlas:
    """Facts by place, and a worked solution for each question.

    An island has a `capital` and an `area` in square kilometres. A town has a `population`, a year
    in which it was `founded`, and a `ferry_to` another town.
    """

    facts: dict[str, dict[str, Any]]
    solutions: list[Worked]

    @read_only
    def look_up(self, place: str, fact: Fact) -> str | int:
        """Gives one fact about an island (capital, area) or a town (the others)."""
        known = self.facts.get(place.strip().title())
        if known is None or fact not in known:
            raise LookupError(f"The atlas has no {fact} for {place!r}.")
        value: str | int = known[fact]
        return value

    @property
    def examples(self) -> list[dspy.Example]:
        """The questions as `question -> answer: int`."""
        return [dspy.Example(worked.fields).with_inputs("question") for worked in self.solutions]


def atlas(seed: int = 0) -> Atlas:
    """Return 64 questions that need chained or parallel look-ups. Each seed has its own facts."""
    rng = random.Random(seed)
    facts: dict[str, dict[str, Any]] = {}
    for island, capital in zip(_ISLANDS, rng.sample(_TOWNS, len(_ISLANDS)), strict=True):
        facts[island] = {"capital": capital, "area": rng.randrange(40, 900)}
    for town in _TOWNS:
        facts[town] = {
            "population": rng.randrange(300, 9000),
            "founded": rng.randrange(1200, 1900),
            "ferry_to": rng.choice([other for other in _TOWNS if other != town]),
        }

    solutions = []
    for at, island in enumerate(_ISLANDS):
        other = _ISLANDS[(at + 3) % len(_ISLANDS)]
        capital = f"the capital of {island}"
        solutions += [
            _solved(
                facts, f"How many people live in {capital}?", [island, "capital", "population"]
            ),
            _solved(
                facts,
                f"When was the town founded that the ferry from {capital} sails to?",
                [island, "capital", "ferry_to", "founded"],
            ),
            _solved(
                facts,
                f"What is the area of {island} and {other} together?",
                *([place, "area"] for place in (island, other)),
            ),
            _solved(
                facts,
                f"How many people live in {capital} and that of {other} together?",
                *([place, "capital", "population"] for place in (island, other)),
            ),
        ]
    for at, town in enumerate(_TOWNS):
        other = _TOWNS[(at + 5) % len(_TOWNS)]
        solutions += [
            _solved(
                facts,
                f"How many people live where the ferry from {town} sails to?",
                [town, "ferry_to", "population"],
            ),
            _solved(
                facts,
                f"How many people live in {town} and {other} together?",
                *([place, "population"] for place in (town, other)),
            ),
        ]
    return Atlas(facts, solutions)


def _solved(facts: dict[str, dict[str, Any]], question: str, *chains: list[str]) -> Worked:
    """Follow each chain of facts from its place, and add up the ends if there are two."""
    steps: list[dict[str, Any]] = []
    ends = []
    for start, *path in chains:
        value: Any = start
        for depth, fact in enumerate(path):
            place = {"result_of": len(steps)} if depth else start
            purpose = f"Find the {fact.replace('_', ' ')} of {'that town' if depth else start}."
            value = facts[value][fact]
            args = {"place": place, "fact": fact}
            steps.append({"purpose": purpose, "tool": "look_up", "args": args, "result": value})
        ends.append(len(steps))
    answer = sum(steps[end - 1]["result"] for end in ends)
    if len(ends) > 1:
        total = {"expression": {"join": [{"result_of": ends[0]}, " + ", {"result_of": ends[1]}]}}
        steps.append(
            {"purpose": "Add them.", "tool": "calculator", "args": total, "result": answer}
        )
    return Worked(inputs={"question": question}, steps=steps, outputs={"answer": answer})
