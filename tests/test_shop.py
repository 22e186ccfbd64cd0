"""The shop example over HTTP, with its server in a process of its own."""

import re
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dspy

import stratagem as sg
from support.agents import act, call
from support.serving import OPERATOR, client, events_in, in_process

FOLDER = Path(__file__).parents[1] / "examples" / "shop"


def support(body):
    """Looks the orders up once in a conversation, and then refunds or names the first."""
    texts = [message["content"] for message in body["messages"]]
    own = "\n".join(texts).rpartition("The real conversation")[2]
    if not (found := re.search(r'"id": (\d+)', own)):
        return act(call("my_orders"))
    if re.search("refund|money back", texts[-1]) and not texts[-1].startswith("Result"):
        return act(call("refund", order_id=int(found[1])))
    reply = texts[-1] if "is refunded" in texts[-1] else f"You have order {found[1]}."
    return {"thought": "Done.", "action": {"reply": reply}}


def test_fifty_customers_and_a_server_killed_before_the_approval(server, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.chdir(tmp_path)
    server.reply, customers = support, range(1, 51)
    execute = runpy.run_path(shop := FOLDER / "shop.py", run_name="__main__")["execute"]
    with dspy.context(lm=sg.connect("m", base_url=server.url)):
        runpy.run_path(FOLDER / "compile.py")["compile_agent"]("agent.json")
    command = ["agent.json", "--log", "runs.db", "--base-url", server.url, "--tools", shop]
    command += ["--provide-from", f"{shop}:customer_of"]

    def post(path, customer, **body):
        return web.post(path, json=body, headers={"X-Customer": str(customer)})

    def converse(customer):
        def say(path, message):
            return post(path, customer, conversation="c", inputs={"message": message})

        *events, (_, reply) = events_in(say("/stream", "What did I order?"))
        pieces = [data["text"] for name, data in events if name == "delta"]
        assert reply["outputs"]["reply"] == "".join(pieces) == f"You have order {customer}01."
        paused = say("/run", "Please refund it.")
        assert (paused.status_code, say("/run", "Hello?").status_code) == (202, 409)
        return customer, paused.json()["id"]

    def approve(approval):
        return web.post(f"/approvals/{approval['id']}", json={"approve": True}, headers=OPERATOR)

    server.bodies.clear()
    with in_process(*command) as (_, url), client(url) as web, ThreadPoolExecutor(50) as threads:
        runs = list(threads.map(converse, customers))
    refunded = "SELECT id FROM orders WHERE status = 'refunded' ORDER BY id"
    assert (len(server.bodies), execute(refunded)) == (3 * 50, [])

    with in_process(*command) as (_, url), client(url) as web, ThreadPoolExecutor(50) as threads:
        replies = threads.map(approve, web.get("/approvals", headers=OPERATOR).json() * 2)
        assert sorted(reply.status_code for reply in replies) == [202] * 50 + [409] * 50
        list(threads.map(lambda run: post("/resume", run[0], id=run[1]), sorted(runs * 2)))
    assert len(server.bodies) == 4 * 50
    assert execute(refunded) == [{"id": 100 * customer + 1} for customer in customers]
