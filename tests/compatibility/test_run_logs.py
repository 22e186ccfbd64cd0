"""A log of format 1 keeps its labels, its conversation and its paused run."""

import shutil
from pathlib import Path

from fastapi.testclient import TestClient

import stratagem as sg
from stratagem.data.traffic import status
from stratagem.serve import create_app
from stratagem.testing import ScriptedModel
from support.serving import KEYS, OPERATOR

LOGS = Path(__file__).with_name("run_logs")
TASK = "message, history: dspy.History -> reply"


def test_format_1(tmp_path):
    refunds = []

    def refund(order: int) -> str:
        """Refunds an order."""
        refunds.append(order)
        return "Refunded."

    log = sg.RunLog(shutil.copy(LOGS / "format-1.db", tmp_path), max_age_days=1e6)
    examples = sg.read_examples(tmp_path / "format-1.db", TASK)
    assert [(row.message, row.reply) for row in examples] == [("你好", "Hello."), ("Bye", "Bye!")]
    assert [(each["runs"], each["paused"], each["reviewed"]) for each in status(log)] == [(4, 1, 2)]

    tools = [sg.Tool(refund, side_effects=True, approval=True)]
    lm = ScriptedModel(lambda _: {"thought": "So.", "action": {"reply": "Done."}})
    app = create_app(sg.load(LOGS / "agent.json", tools=tools), lm=lm, log=log, **KEYS)
    web = TestClient(app, headers=OPERATOR)
    (paused,) = web.get("/approvals").json()
    web.post(f"/approvals/{paused['id']}", json={"approve": True}).raise_for_status()
    web.post("/run", json={"inputs": {"message": "Thanks."}, "conversation": "c"})
    assert refunds == [7]
    assert all(text in lm.calls[-1].text for text in ("My order is 7.", "Refund it.", "Thanks."))
