"""Requests that schemathesis makes from the OpenAPI schema get no 5xx."""

import datetime
import os
from typing import Literal

import dspy
import pydantic
import schemathesis
from hypothesis import HealthCheck, settings

import stratagem as sg
from stratagem.serve import create_app
from stratagem.testing import ScriptedModel
from support.serving import KEYS, OPERATOR


class Order(pydantic.BaseModel):
    total: float
    due: datetime.date | None = None


class Task(dspy.Signature):
    message: str = dspy.InputField()
    orders: list[Order] = dspy.InputField(default=[])
    history: dspy.History = dspy.InputField()
    label: Literal["a", "b"] = dspy.OutputField()


app = create_app(sg.ZeroShot(Task), lm=ScriptedModel(), log=sg.RunLog(None), **KEYS)
schema = schemathesis.openapi.from_asgi("/openapi.json", app)
schema.config.phases.coverage.enabled = "FUZZ_EXAMPLES" in os.environ


@schema.parametrize()
@settings(
    max_examples=int(os.getenv("FUZZ_EXAMPLES", "5")), suppress_health_check=list(HealthCheck)
)
def test_no_request_gets_a_server_error(case):
    case.call_and_validate(headers=OPERATOR, checks=[schemathesis.checks.not_a_server_error])
