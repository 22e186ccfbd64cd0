"""The support agent over HTTP. README.md has the requests.

python examples/shop/server.py agent.json shop.db
"""

import argparse
import json
from dataclasses import asdict
from typing import Annotated

import dspy
import uvicorn
from fastapi import Body, FastAPI, Header, HTTPException
from fastapi.responses import StreamingResponse
from shop import Shop

import stratagem as sg


def event(name, data):
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"


class Desk:
    """Conversations and paused runs are kept in the database, so they outlast the server."""

    def __init__(self, agent, shop):
        self.agent, self.shop = agent, shop

    async def chat(self, customer, name, message):
        """A turn, as server-sent events."""
        with sg.provide(customer=customer):
            events = sg.stream(self.agent, message=message, history=self.history(customer, name))
        try:
            async for each in events:
                if isinstance(each, sg.Delta):
                    yield event("delta", {"text": each.text, "restart": each.restart})
            yield event("reply", self.keep(customer, name, events.result))
        except sg.ApprovalNeeded as paused:
            yield event("waiting", self.keep_paused(customer, name, paused))
        except sg.StratagemError as error:  # Its message may name the model's server.
            yield event("error", {"error": type(error).__name__})

    async def decide(self, approval, decision):
        # Taking it is one statement, so of two requests at once only one resumes the run.
        take = "UPDATE approvals SET is_taken = 1 WHERE id = ? AND NOT is_taken"
        if not self.shop.change(take, approval):
            raise HTTPException(404, "No run waits under that id.")
        (row,) = self.shop.rows("SELECT * FROM approvals WHERE id = ?", approval)
        try:
            with sg.provide(customer=row["customer"]):
                out = await sg.aresume(self.agent, row["state"], approve=decision)
        except sg.ApprovalNeeded as paused:
            return self.keep_paused(row["customer"], row["name"], paused)
        except sg.StratagemError as error:
            if error.state:  # It has any refund that was made, so staff can safely try again.
                release = "UPDATE approvals SET state = ?, is_taken = 0 WHERE id = ?"
                self.shop.change(release, error.state, approval)
            raise HTTPException(502, type(error).__name__) from error
        return self.keep(row["customer"], row["name"], out)

    def waiting(self):
        rows = self.shop.rows("SELECT id, customer, calls FROM approvals WHERE NOT is_taken")
        return [row | {"calls": json.loads(row["calls"])} for row in rows]

    def is_waiting(self, customer, name):
        statement = "SELECT id FROM approvals WHERE customer = ? AND name = ? AND NOT is_taken"
        return bool(self.shop.rows(statement, customer, name))

    def history(self, customer, name):
        statement = "SELECT history FROM conversations WHERE customer = ? AND name = ?"
        rows = self.shop.rows(statement, customer, name)
        return json.loads(rows[0]["history"]) if rows else dspy.History(messages=[])

    def keep(self, customer, name, out):
        history = out.run.history.model_dump_json()
        self.shop.change("REPLACE INTO conversations VALUES (?, ?, ?)", customer, name, history)
        return {"reply": out.reply}

    def keep_paused(self, customer, name, paused):
        """The state never leaves the server."""
        approval, calls = paused.calls[0].id, json.dumps(list(map(asdict, paused.calls)))
        statement = "INSERT INTO approvals VALUES (?, ?, ?, ?, ?, 0)"
        self.shop.change(statement, approval, customer, name, calls, paused.state)
        return {"approval": approval}


def make_app(file, database, lm):
    shop = Shop(database)
    agent = sg.load(file, tools=shop.tools)
    agent.set_lm(lm)
    agent.budget = sg.Budget(calls=8, seconds=120)
    app, desk = FastAPI(), Desk(agent, shop)

    @app.post("/chats/{name}")
    def chat(
        name: str,
        message: Annotated[str, Body(embed=True)],
        x_customer: Annotated[int, Header()],  # A real shop takes this from its login.
    ):
        if desk.is_waiting(x_customer, name):
            raise HTTPException(409, "This conversation waits for a decision.")
        return StreamingResponse(
            desk.chat(x_customer, name, message), media_type="text/event-stream"
        )

    @app.get("/staff/approvals")
    def waiting():
        return desk.waiting()

    @app.post("/staff/approvals/{approval}")
    async def decide(approval: str, approve: Annotated[bool | str, Body(embed=True)]):
        return await desk.decide(approval, approve)

    return app


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description="Serve the shop's support agent on loopback.")
    flags.add_argument("file")
    flags.add_argument("database")
    flags.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    flags.add_argument("--base-url", help="without it, the model runs in this process")
    flags.add_argument("--port", type=int, default=8000)
    args = flags.parse_args()
    lm = sg.connect(args.model, base_url=args.base_url) if args.base_url else sg.local(args.model)
    uvicorn.run(make_app(args.file, args.database, lm), host="127.0.0.1", port=args.port)
