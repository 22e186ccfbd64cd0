"""The programs whose paused runs are kept in tests/compatibility/paused/."""

from typing import Any, NamedTuple

import stratagem as sg
from support.agents import act, call, finish, plan, ref, step

TASK = "question -> answer"


class Shop:
    def __init__(self):
        self.log = []

    def price(self, order: str) -> int:
        """Gives what an order cost."""
        self.log.append(("price", order))
        return 30

    def refund(self, amount: int, user: sg.Provided[Any]) -> str:
        """Pays money back."""
        self.log.append(("refund", amount, user))
        return "paid"


class Case(NamedTuple):
    pattern: type
    user: Any
    before: list
    after: list

    def program(self, shop):
        refund = sg.Tool(shop.refund, side_effects=True, approval=True)
        return self.pattern(TASK, tools=[shop.price, refund])


TURNS = [act(call("price", order="A1")), act(call("refund", amount=30))]
PLAN = plan(step(1, "price", order="A1"), step(2, "refund", amount=ref(1)))
CODE = "```python\nfinal_answer(refund(price('A1')))\n```"
CASES = {
    "react": Case(sg.ReAct, "alice", TURNS, [finish("paid")]),
    "rewoo": Case(sg.ReWOO, "alice", [PLAN], [{"answer": "paid"}]),
    "code-act": Case(sg.CodeAct, "alice", [CODE], []),
    "provided-dict": Case(sg.ReAct, {"id": "alice"}, TURNS, [finish("paid")]),
}
