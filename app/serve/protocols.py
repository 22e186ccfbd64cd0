"""A program over server-sent events, OpenAI's chat completions and MCP."""

import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import asdict, dataclass
from typing import Any

import dspy
import pydantic
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from stratagem.modules.chain_of_thought import ChainOfThought
from stratagem.modules.few_shot import FewShot
from stratagem.modules.react import ReAct
from stratagem.modules.zero_shot import ZeroShot
from stratagem.runtime.core.record import Step
from stratagem.runtime.core.task import is_optional, own_instructions
from stratagem.runtime.core.text import as_text
from stratagem.runtime.lm.deltas import Delta
from stratagem.serve.guard import ApiError, Json, api_error
from stratagem.serve.schemas import Schemas
from stratagem.serve.service import Call, Service

# Chat completions can't take text back, so only these, which write one draft, are streamed live.
_ONE_DRAFT = (ZeroShot, FewShot, ChainOfThought, ReAct, dspy.Predict, dspy.ChainOfThought)
_MCP_TOOL = "run"


def _event(data: Any, name: str | None = None) -> str:
    return f"event: {name}\n" * bool(name) + f"data: {json.dumps(data)}\n\n"


async def _streaming(
    events: AsyncGenerator[Any, None], render: Callable[[Any], str], name: str | None
) -> Response:
    """Wait for the first event that is no failed step, so that an early error has a status code."""
    while getattr(event := await anext(events), "error", None):
        pass
    first = render(event)

    async def body() -> AsyncIterator[str]:
        async with aclosing(events):
            try:
                yield first
                async for event in events:
                    yield render(event)
            except Exception as error:
                yield _event(api_error(error).body, name)

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(body(), headers=headers, media_type="text/event-stream")


async def stream_run(service: Service, call: Call) -> Response:
    """A step is only named, since its inputs and a tool's result are not for the caller."""

    def render(event: Any) -> str:
        if isinstance(event, Step):
            return _event({"role": event.role}, "step")
        if isinstance(event, Delta):
            return _event(asdict(event), "delta")
        return _event(event, "reply")

    return await _streaming(service.events(call), render, "error")


class TextPart(pydantic.BaseModel):
    text: str


class Message(pydantic.BaseModel):
    role: str
    content: str | list[TextPart] | None = None

    @property
    def text(self) -> str:
        parts = self.content or ""
        return parts if isinstance(parts, str) else "\n".join(part.text for part in parts)


class ChatRequest(pydantic.BaseModel):
    """Other fields, such as `model` and `temperature`, are ignored."""

    messages: list[Message] = pydantic.Field(min_length=1)
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None


async def complete_chat(
    service: Service, schemas: Schemas, chat: ChatRequest, request: Request
) -> Response:
    inputs = schemas.inputs.model_validate(_chat_inputs(service, chat.messages))
    call = await service.call_of(inputs, request)
    head = {"created": int(time.time()), "model": service.version}
    if not chat.stream:
        reply = await service.run(call)
        message = {"role": "assistant", "content": _content(reply)}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        head |= {"id": reply["id"], "object": "chat.completion", "usage": _usage(reply)}
        return Json(head | {"choices": [choice]})

    head |= {"id": secrets.token_hex(12), "object": "chat.completion.chunk"}
    sent = ""
    is_live = type(service.program) in _ONE_DRAFT and len(service.signature.output_fields) == 1

    def chunk(text: str, finish_reason: str | None = None, **more: Any) -> str:
        delta = {"content": text} if sent else {"role": "assistant", "content": text}
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return _event(head | {"choices": [choice]} | more)

    def render(event: Any) -> str:
        nonlocal sent, is_live
        if isinstance(event, dict):
            if not (content := _content(event)).startswith(sent):
                raise ApiError(502, "restarted", "The text so far was replaced.", event["id"])
            text = chunk(content[len(sent) :], "stop", run_id=event["id"])
            if (chat.stream_options or {}).get("include_usage"):
                text += _event(head | {"choices": [], "usage": _usage(event)})
            return text + "data: [DONE]\n\n"
        is_live &= not (isinstance(event, Delta) and event.restart and sent)
        if not (is_live and isinstance(event, Delta) and event.text):
            return ": working\n\n"
        text, sent = chunk(event.text), sent + event.text
        return text

    return await _streaming(service.events(call), render, None)


def _chat_inputs(service: Service, messages: list[Message]) -> Any:
    """The last message is the one text input, or else a JSON object of the inputs."""
    *earlier, last = messages
    fields = {k: v for k, v in service.signature.input_fields.items() if k != service.history}
    required = [name for name, field in fields.items() if not is_optional(field)] or list(fields)
    try:
        is_text = len(required) == 1 and fields[required[0]].annotation is str
        inputs = {required[0]: last.text} if is_text else json.loads(last.text)
    except (ValueError, RecursionError):
        inputs = None
    if last.role != "user" or not isinstance(inputs, dict):
        wanted = "the input" if is_text else f"a JSON object with {', '.join(fields)}"
        raise ApiError(422, "invalid_request", f"End with a user message that holds {wanted}.")
    # A system message is left out, since it would change the compiled instructions.
    kept = [each for each in earlier if each.role in ("user", "assistant")]
    turns = [{"role": each.role, "content": each.text} for each in kept]
    return inputs | ({service.history: {"messages": turns}} if service.history else {})


def _content(reply: dict[str, Any]) -> str:
    """Return the one output's text, or all of them as JSON."""
    if (outputs := reply["outputs"]) is None:
        problem = f"The run {reply['id']} waits for approval. POST /resume gives its result."
        raise ApiError(409, "approval_needed", problem, reply["id"])
    value = next(iter(outputs.values())) if len(outputs) == 1 else outputs
    return "" if value is None else as_text(value)


def _usage(reply: dict[str, Any]) -> dict[str, int]:
    counts = {name: reply["usage"][name] for name in ("prompt_tokens", "completion_tokens")}
    return counts | {"total_tokens": sum(counts.values())}


@dataclass
class McpEndpoint:
    """The program as one tool, over stateless streamable HTTP."""

    service: Service
    schemas: Schemas
    max_body_size: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from mcp.server import Server
        from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

        # One for each request, since a mounted app gets no lifespan in which to run a shared one.
        manager = StreamableHTTPSessionManager(
            Server("stratagem", on_list_tools=self._list_tools, on_call_tool=self._call_tool),
            json_response=True,
            stateless=True,
            max_request_body_size=self.max_body_size,
        )
        async with manager.run():
            await manager.handle_request(scope, receive, send)

    async def _list_tools(self, context: Any, params: Any) -> Any:
        from mcp import types

        signature = self.service.signature
        tool = types.Tool(
            name=_MCP_TOOL,
            description=own_instructions(signature) or signature.signature,
            input_schema=self.schemas.inputs.model_json_schema(),
            output_schema=self.schemas.outputs.model_json_schema(mode="serialization"),
            annotations=types.ToolAnnotations(read_only_hint=self.service.is_read_only),
        )
        return types.ListToolsResult(tools=[tool])

    async def _call_tool(self, context: Any, params: Any) -> Any:
        from mcp import types

        try:
            if params.name != _MCP_TOOL:
                raise ApiError(404, "not_found", f"The only tool is {_MCP_TOOL}.")
            inputs = self.schemas.inputs.model_validate(params.arguments or {})
            reply = await self.service.run(await self.service.call_of(inputs, context.request))
            _content(reply)  # It raises for a paused run.
        except Exception as error:
            problem = types.TextContent(text=api_error(error).message)
            return types.CallToolResult(content=[problem], is_error=True)
        return types.CallToolResult(
            content=[types.TextContent(text=as_text(reply["outputs"]))],
            structured_content=reply["outputs"],
            _meta={"run_id": reply["id"]},
        )
