"""ReAct's turns as a server's own tool calls."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dspy import lm15

from stratagem.runtime.core.task import unused_name
from stratagem.runtime.core.text import each_observed
from stratagem.runtime.lm.adapter.schema import Schema
from stratagem.signatures.turns import NativeCall

ANSWER_TOOL = "final_answer"
_NO_ID = "none"
MAX_NAME_LENGTH = 60  # OpenAI takes 64 characters, and a number may be added.


class NativeForm:
    """How a role's thought and action are written and read.

    One output of text is given as plain text. Any other answer is a call to a tool of ours, whose
    arguments are validated like any reply.

    Args:
        declarations: Each tool's `name`, `description` and `parameters`.
        answer: The answer's JSON Schema.
        text_output: The task's one output, if that is text.

    Attributes:
        answer_tool: The name of that tool, or None.
    """

    def __init__(
        self,
        declarations: Sequence[Mapping[str, Any]],
        answer: Schema,
        fields: tuple[str, str],
        text_output: str | None,
    ) -> None:
        (self._thought, self._action), self._text_output = fields, text_output
        self._names = _names_for_servers([tool["name"] for tool in declarations])
        self.tools = tuple(
            lm15.FunctionTool(self._names[t["name"]], t["description"] or None, t["parameters"])
            for t in declarations
        )
        self.answer_tool = None
        if text_output:
            self.instruction = answer["properties"][text_output].get("description", "")
        else:
            self.answer_tool = unused_name(ANSWER_TOOL, self._names.values())
            self.instruction = f"Give the answer by calling {self.answer_tool}."
            parameters = {key: value for key, value in answer.items() if key != "description"}
            self.tools += (lm15.FunctionTool(self.answer_tool, "Gives the answer.", parameters),)

    def answer_messages(self, answer: Mapping[str, Any]) -> list[lm15.Message]:
        if self._text_output:
            return [lm15.Message.assistant(str(answer.get(self._text_output) or "(empty)"))]
        call = {"tool": self.answer_tool, "args": dict(answer)}
        return self.messages({self._action: [call]}, "The answer is given.", None)

    def read_calls(self, message: lm15.Message) -> dict[str, Any]:
        own_names = {shown: own for own, shown in self._names.items()}
        calls = [
            NativeCall(
                tool=own_names.get(part.name, part.name),
                args=part.input,
                message=message,
                id=part.id,
            )
            for part in message.parts_of(lm15.ToolCallPart)
        ]
        said = "".join(part.text for part in message.parts_of(lm15.TextPart)).strip()
        return {self._thought: said or None, self._action: calls}

    def messages(
        self, reply: Mapping[str, Any], response: str, original: lm15.Message | None
    ) -> list[lm15.Message]:
        """Return the model's calls and their results. A demo has no original, so one is made."""
        message = original or self._as_message(reply)
        calls = message.parts_of(lm15.ToolCallPart)
        results = [
            lm15.tool_result(call.id, text or "(empty)", name=call.name)
            for call, text in zip(calls, each_observed(response, len(calls)), strict=True)
        ]
        return [message, lm15.Message.tool(results)]

    def _as_message(self, reply: Mapping[str, Any]) -> lm15.Message:
        thought = [lm15.TextPart(text)] if (text := reply.get(self._thought)) else []
        calls = [
            lm15.ToolCallPart(_NO_ID, self._names.get(call["tool"], call["tool"]), call["args"])
            for call in reply[self._action]
        ]
        return lm15.Message.assistant([*thought, *calls])


def with_call_ids(messages: Sequence[lm15.Message]) -> list[lm15.Message]:
    """Number the calls that no server made, and their results. Mistral wants nine characters."""
    counts = {"tool_call": itertools.count(1), "tool_result": itertools.count(1)}

    def lacks_id(part: Any) -> bool:
        return part.type in counts and part.id == _NO_ID

    def numbered(part: Any) -> Any:
        return replace(part, id=f"call{next(counts[part.type]):05}") if lacks_id(part) else part

    return [
        replace(each, parts=tuple(map(numbered, each.parts)))
        if any(map(lacks_id, each.parts))
        else each
        for each in messages
    ]


def _names_for_servers(names: list[str]) -> dict[str, str]:
    """Return names of ASCII letters, digits, `_` and `-`, which every server takes."""
    shown = {}
    for number, name in enumerate(names, 1):
        safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:MAX_NAME_LENGTH]
        shown[name] = name if safe == name else f"{safe}_{number}"
    return shown
