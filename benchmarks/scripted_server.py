"""A chat completions server on loopback that writes scripted replies at a set speed."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PIECE = 16


class ScriptedServer(ThreadingHTTPServer):
    """`script(body)` gives the reply's fields and the seconds that writing them takes."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = None
        self.bodies = []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        fields, seconds = self.server.script(body)
        text, started = json.dumps(fields), time.monotonic()
        self.send_response(200)
        kind = "text/event-stream" if body.get("stream") else "application/json"
        self.send_header("Content-Type", kind)
        self.end_headers()
        if not body.get("stream"):
            time.sleep(seconds)
            message = {"role": "assistant", "content": text}
            reply = {"choices": [{"message": message, "finish_reason": "stop"}]}
            self.wfile.write(json.dumps(reply).encode())
            return
        for at in range(0, len(text), PIECE):
            due = started + seconds * min((at + PIECE) / len(text), 1)
            time.sleep(max(due - time.monotonic(), 0))
            self.event({"delta": {"content": text[at : at + PIECE]}})
        self.event({"delta": {}, "finish_reason": "stop"})

    def event(self, choice):
        self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())

    def log_message(self, *_):
        pass
