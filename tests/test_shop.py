"""The shop example over HTTP, with its server in a process of its own."""

import json
import re
import runpy
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import dspy
import httpx2

import stratagem as sg
from support.agents import act, call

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


@contextmanager
def serving(folder, model_url):
    """The server is killed at the end."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, FOLDER / "server.py", "agent.json", "shop.db", "--port", str(port)]
    with (
        subprocess.Popen([*command, "--base-url", model_url], cwd=folder) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as web,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx2.ConnectError):
                    web.get("/staff/approvals")
                    break
                time.sleep(0.1)
            yield web
        finally:
            process.kill()


def say(web, customer, message):
    sent = web.post("/chats/c", json={"message": message}, headers={"X-Customer": str(customer)})
    return [
        (name, json.loads(data)) for name, data in re.findall("event: (.*)\ndata: (.*)", sent.text)
    ]


def test_fifty_customers_and_a_server_killed_before_the_approval(server, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    server.reply, customers = support, range(1, 51)
    with dspy.context(lm=sg.connect("m", base_url=server.url)):
        runpy.run_path(FOLDER / "compile.py")["compile_agent"](tmp_path / "agent.json")

    def converse(customer):
        *deltas, last = say(web, customer, "What did I order?")
        reply = f"You have order {100 * customer + 1}."
        assert last == ("reply", {"reply": reply})
        assert len(deltas) > 1
        assert "".join(delta["text"] for _, delta in deltas) == reply
        ((name, data),) = say(web, customer, "Please refund it.")
        assert name == "waiting"
        return data["approval"]

    def approve(approval):
        return web.post(f"/staff/approvals/{approval}", json={"approve": True})

    server.bodies.clear()
    with serving(tmp_path, server.url) as web, ThreadPoolExecutor(50) as threads:
        approvals = list(threads.map(converse, customers))
    shop = runpy.run_path(FOLDER / "shop.py")["Shop"](tmp_path / "shop.db")
    refunded = "SELECT id FROM orders WHERE status = 'refunded' ORDER BY id"
    assert (len(server.bodies), shop.rows(refunded)) == (3 * 50, [])

    with serving(tmp_path, server.url) as web, ThreadPoolExecutor(50) as threads:
        assert len(web.get("/staff/approvals").json()) == 50
        replies = list(threads.map(approve, [each for each in approvals for _ in range(2)]))
    assert sorted(reply.status_code for reply in replies) == [200] * 50 + [404] * 50
    assert len(server.bodies) == 4 * 50
    assert shop.rows(refunded) == [{"id": 100 * customer + 1} for customer in customers]
