"""Servers on loopback: an ASGI app in a thread, and `stratagem serve` in a process of its own."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import httpx2
import uvicorn

CALLER, OPERATOR = ({"Authorization": f"Bearer {key}"} for key in ("caller-key", "operator-key"))
KEYS = {"api_key": "caller-key", "operator_key": "operator-key"}
COMMAND = [sys.executable, "-c", "from stratagem.cli import main; main()"]


def client(url):
    return httpx2.Client(base_url=url, headers=CALLER, trust_env=False, timeout=120)


def events_in(response):
    pairs = re.findall("event: (.*)\ndata: (.*)", response.text)
    return [(name, json.loads(data)) for name, data in pairs]


@contextmanager
def in_thread(app):
    """Yield the server's URL."""
    web = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=web.run, args=([listener],), daemon=True)).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            web.should_exit = True
            thread.join()


@contextmanager
def in_process(*arguments, cwd=None):
    """Yield the process and its URL. It is killed at the end, with its workers."""
    keys = {f"STRATAGEM_{name.upper()}": key for name, key in KEYS.items()}
    command = [*COMMAND, "serve", *map(str, arguments), "--port", "0"]
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=cwd, env=os.environ | keys, **options) as process:
        try:
            said = ""
            while not (found := re.search(r"Serving .*? at (\S+)\. ", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            threading.Thread(target=sys.stderr.writelines, args=(process.stderr,)).start()
            yield process, found[1]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
