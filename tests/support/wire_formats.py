"""A scripted model behind a loopback server, in each of the four wire formats.

Each format reads a request's body into the parts that a script looks at, and writes its reply.
"""

import json
from uuid import uuid4

import dspy
from dspy import lm15

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.server import Raw, Server, completion, failure, stream


def _text(content):
    return content if isinstance(content, str) else "".join(each["text"] for each in content)


def _events(events):
    lines = [
        f"event: {each.get('type', 'message')}\ndata: {json.dumps(each)}\n\n" for each in events
    ]
    return Raw(200, "".join(lines), {"Content-Type": "text/event-stream"})


class Chat:
    model = "groq/unlisted"

    def read(self, body):
        request = lm15.request_from_openai_chat({k: body[k] for k in body if "stream" not in k})
        parts = [(message.role, part) for message in request.messages for part in message.parts]
        schema = (request.config.response_format or {}).get("schema")
        return request.system, parts, request.tools, schema

    def write(self, text, calls, streamed):
        calls = [
            {"id": c.id, "function": {"name": c.name, "arguments": json.dumps(c.input)}}
            for c in calls
        ]
        if streamed:
            return stream({"content": text, "tool_calls": calls})
        return completion(text, tool_calls=calls)


class Responses:
    model = "openai/gpt-4.1"

    def read(self, body):
        parts = []
        for item in body["input"]:
            if item.get("type") == "function_call":
                call = item["call_id"], item["name"], json.loads(item["arguments"])
                parts.append(("assistant", lm15.ToolCallPart(*call)))
            elif item.get("type") == "function_call_output":
                parts.append(("tool", lm15.tool_result(item["call_id"], _text(item["output"]))))
            else:
                parts.append((item["role"], lm15.TextPart(_text(item["content"]))))
        tools = [lm15.FunctionTool(t["name"], None, t["parameters"]) for t in body.get("tools", ())]
        schema = body.get("text", {}).get("format", {}).get("schema")
        return body.get("instructions"), parts, tools, schema

    def write(self, text, calls, streamed):
        content = [{"type": "output_text", "text": text}]
        output = [{"type": "message", "role": "assistant", "content": content}] if text else []
        events = [{"type": "response.output_text.delta", "output_index": 0, "delta": text}]
        for index, call in enumerate(calls, 1):
            item = {"type": "function_call", "call_id": call.id, "name": call.name}
            output.append(item | {"arguments": (arguments := json.dumps(call.input))})
            at = {"output_index": index}
            events += [
                {"type": "response.output_item.added", "item": item | {"arguments": ""}, **at},
                {"type": "response.function_call_arguments.delta", "delta": arguments, **at},
            ]
        usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
        whole = {"id": "1", "status": "completed", "output": output, "usage": usage}
        events.append({"type": "response.completed", "response": whole})
        return _events(events) if streamed else Raw(200, whole)


class Anthropic:
    model = "anthropic/claude-sonnet-4-5"

    def read(self, body):
        assert body["max_tokens"]
        parts = []
        for message in body["messages"]:
            content = message["content"]
            for block in [{"text": content}] if isinstance(content, str) else content:
                if block.get("type") == "tool_use":
                    call = lm15.ToolCallPart(block["id"], block["name"], block["input"])
                    parts.append(("assistant", call))
                elif block.get("type") == "tool_result":
                    result = lm15.tool_result(block["tool_use_id"], _text(block["content"]))
                    parts.append(("tool", result))
                else:
                    assert block["text"].strip()
                    parts.append((message["role"], lm15.TextPart(block["text"])))
        tools = [
            lm15.FunctionTool(t["name"], None, t["input_schema"]) for t in body.get("tools", ())
        ]
        schema = body.get("output_config", {}).get("format", {}).get("schema")
        return _text(body.get("system", "")), parts, tools, schema

    def write(self, text, calls, streamed):
        blocks = [{"type": "text", "text": text}] if text else []
        blocks += [
            {"type": "tool_use", "id": c.id, "name": c.name, "input": c.input} for c in calls
        ]
        end = {"stop_reason": "tool_use" if calls else "end_turn"}
        cache = {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
        message = {"id": "1", "usage": {"input_tokens": 10, "output_tokens": 5, **cache}}
        if not streamed:
            return Raw(200, message | end | {"content": blocks})
        events = [{"type": "message_start", "message": message}]
        for index, block in enumerate(blocks):
            empty, delta = {"text": ""}, {"type": "text_delta", "text": text}
            if "input" in block:
                arguments = json.dumps(block["input"])
                empty, delta = (
                    {"input": {}},
                    {"type": "input_json_delta", "partial_json": arguments},
                )
            events += [
                {"type": "content_block_start", "index": index, "content_block": block | empty},
                {"type": "content_block_delta", "index": index, "delta": delta},
                {"type": "content_block_stop", "index": index},
            ]
        last = {"type": "message_delta", "delta": end, "usage": message["usage"]}
        return _events([*events, last, {"type": "message_stop"}])


class Gemini:
    model = "gemini/gemini-2.5-flash"

    def read(self, body):
        parts = []
        for content in body["contents"]:
            for part in content["parts"]:
                if call := part.get("functionCall"):
                    call = lm15.ToolCallPart(call["id"], call["name"], call["args"])
                    parts.append(("assistant", call))
                elif result := part.get("functionResponse"):
                    assert result["name"]
                    (text,) = result["response"].values()
                    parts.append(("tool", lm15.tool_result(result["id"], text)))
                else:
                    role = "assistant" if content["role"] == "model" else "user"
                    parts.append((role, lm15.TextPart(part["text"])))
        tools = [
            lm15.FunctionTool(t["name"], None, t.get("parametersJsonSchema") or t["parameters"])
            for group in body.get("tools", ())
            for t in group["functionDeclarations"]
        ]
        config = body.get("generationConfig", {})
        schema = config.get("responseJsonSchema") or config.get("responseSchema")
        return _text(body.get("systemInstruction", {}).get("parts", "")), parts, tools, schema

    def write(self, text, calls, streamed):
        parts = [{"text": text}] if text else []
        parts += [{"functionCall": {"id": c.id, "name": c.name, "args": c.input}} for c in calls]
        usage = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}
        candidate = {"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}
        whole = {"candidates": [candidate], "usageMetadata": usage}
        return _events([whole]) if streamed else Raw(200, whole)


FORMATS = {"connect": Chat(), "chat": Chat()} | {
    kind.__name__.lower(): kind() for kind in (Responses, Anthropic, Gemini)
}


class WireServer(Server):
    """Each model has its own script, which the server finds by the request's key."""

    def __init__(self, name):
        super().__init__()
        self.name, self.format, self._scripts = name, FORMATS[name], {}

    def model(self, script=None):
        """Return a stand-in for `ScriptedModel(script)` that goes over the wire."""
        self._scripts[key := uuid4().hex] = scripted = ScriptedModel(script)
        if self.name == "connect":
            lm = sg.connect("m", base_url=self.url, api_key=key, retries=0)
        else:
            options = {"api_base": self.url, "api_key": key, "cache": False, "num_retries": 0}
            lm = dspy.LM(self.format.model, **options)
        lm.calls = scripted.calls
        return lm

    def answer(self, body):
        handler = self._handlers[id(body)]
        (scripted,) = (v for k, v in list(self._scripts.items()) if k in str(handler.headers))
        system, parts, tools, schema = self.format.read(body)
        ids = [[p.id for _, p in parts if p.type == kind] for kind in ("tool_call", "tool_result")]
        if ids[0] != ids[1]:
            return failure(400, "Each tool call needs its result.")
        request = lm15.Request(
            model="scripted",
            system=system or None,
            messages=tuple(lm15.Message(role, (part,)) for role, part in parts),
            tools=tuple(tools),
            config=lm15.Config(
                response_format=schema and {"type": "json_schema", "schema": schema}
            ),
        )
        try:
            message = scripted.engine.complete(request).message
        except dspy.LMError as error:
            return failure(500, str(error))
        text = "".join(part.text for part in message.parts_of(lm15.TextPart))
        streamed = body.get("stream") or "stream" in handler.path
        return self.format.write(text, message.parts_of(lm15.ToolCallPart), streamed)
