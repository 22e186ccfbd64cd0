"""A shorter way through `dspy.LM.acall` for the commonest request."""

from typing import Any

import dspy
from dspy import lm15
from dspy.clients import execution
from dspy.clients.errors import error_boundary
from dspy.utils.callback import with_callbacks


class PlainTextLM(dspy.LM):
    """DSPy goes to a thread twice a request: to read media files, and to look up prices. Text for
    an engine of ours needs neither, and the two switches cost more CPU than the work."""

    async def acall(self, prompt: Any = None, **options: Any) -> Any:
        plain = not (options or self.cache or self.num_retries)
        if plain and isinstance(prompt, lm15.Request) and is_text(prompt):
            return await self._direct(prompt=prompt)
        return await super().acall(prompt, **options)

    @with_callbacks  # type: ignore[untyped-decorator]
    async def _direct(self, prompt: lm15.Request) -> Any:
        call, attempt = self._prepared(prompt), execution._Attempt()
        with error_boundary(self.model, unexpected=True):
            await execution._aattempt(self, call, self.async_engine, None, attempt, [])
        return execution.finalize(self, call, attempt.result)

    def _prepared(self, request: lm15.Request) -> Any:
        """DSPy checks every string of the schema each time. Only the texts can be new."""
        if request.model != self.model:
            return execution.prepare(self, request, {}, asynchronous=True)  # Which refuses it.
        execution._check_encodable([request.system, *(m.text for m in request.messages)], "request")
        return execution.PreparedCall(request, None, {}, False, None, 1, asynchronous=True)


def is_text(request: lm15.Request) -> bool:
    """Whether it is a conversation of plain texts, without tools or media."""
    return (
        not request.tools
        and isinstance(request.system, str | None)
        and all(
            message.role in ("user", "assistant") and [p.type for p in message.parts] == ["text"]
            for message in request.messages
        )
    )
