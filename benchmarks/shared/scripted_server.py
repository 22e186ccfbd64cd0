"""A chat completions server on loopback that writes scripted replies at a set speed."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PIECE = 16
USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}


class TooManyRequests(Exception):
    """A script raises this, with the headers for its 429."""


class ScriptedServer(ThreadingHTTPServer):
    """`script(body)` gives the reply's message and the seconds that writing it takes."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = None
        self.bodies = []
        threading.Thread(target=self.serve_forever, daemon=True).start()


def asks_for(body, field):
    return field in body["response_format"]["json_schema"]["schema"]["properties"]


def events_of(text):
    choices = [{"delta": {"content": text[at : at + PIECE]}} for at in range(0, len(text), PIECE)]
    choices[-1]["finish_reason"] = "stop"
    return [f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        try:
            message, seconds = self.server.script(body)
        except TooManyRequests as refusal:
            self.send("application/json", ['{"error": "Slow down."}'], 0, 429, *refusal.args)
            return
        if body.get("stream"):
            self.send("text/event-stream", events_of(message["content"]), seconds)
            return
        choice = {
            "index": 0,
            "message": {"role": "assistant", **message},
            "finish_reason": "tool_calls" if "tool_calls" in message else "stop",
        }
        about = {"id": f"reply{len(self.server.bodies)}", "object": "chat.completion", "created": 1}
        reply = about | {"model": body["model"], "choices": [choice], "usage": USAGE}
        time.sleep(seconds)
        self.send("application/json", [json.dumps(reply)], 0)

    def send(self, kind, pieces, seconds, status=200, headers=None):
        started = time.monotonic()
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(sum(map(len, pieces))))
        self.end_headers()
        for number, piece in enumerate(pieces, 1):
            time.sleep(max(started + seconds * number / len(pieces) - time.monotonic(), 0))
            self.wfile.write(piece.encode())

    def log_message(self, *_):
        pass
