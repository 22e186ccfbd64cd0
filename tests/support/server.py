"""A chat completions server on loopback whose replies a test sets."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}


@dataclass
class Raw:
    status: int
    body: object
    headers: dict = field(default_factory=dict)


def failure(status, message, headers=None, **details):
    return Raw(status, {"error": {"message": message, **details}}, headers or {})


def completion(content, finish_reason="stop", usage=USAGE, **message):
    message = {"role": "assistant", "content": content, **message}
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    return Raw(200, {"id": "1", "model": "m", "choices": [choice], "usage": usage})


def stream(*deltas, finish_reason="stop"):
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    if finish_reason:
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]})
        chunks.append({"choices": [], "usage": USAGE})
    events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    return Raw(200, events, {"Content-Type": "text/event-stream"})


class Server(ThreadingHTTPServer):
    """`reply` is a function of the request's body, or a list of which the last item repeats."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reply = [{"answer": "ok"}]
        self.bodies, self.headers = [], []
        self._handlers = {}
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def key_of(self, body):
        return self._handlers[id(body)].headers.get("Authorization", "").removeprefix("Bearer ")

    def connection_of(self, body):
        return self._handlers[id(body)].connection

    def answer(self, body):
        if callable(self.reply):
            reply = self.reply(body)
        else:
            reply = self.reply.pop(0) if len(self.reply) > 1 else self.reply[0]
        if isinstance(reply, Raw) or reply is None:
            return reply
        text = reply if isinstance(reply, str) else json.dumps(reply, ensure_ascii=False)
        if body.get("stream"):
            return stream(*({"content": text[at : at + 4]} for at in range(0, len(text), 4)))
        return completion(text)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.headers.append(self.headers)
        self.server._handlers[id(body)] = self
        if (reply := self.server.answer(body)) is None:
            return  # The connection is dropped.
        content = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(content)}
        with contextlib.suppress(ConnectionError):
            self.send_response(reply.status)
            for name, value in (headers | reply.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass
