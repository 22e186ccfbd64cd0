"""Serving `dspy.streamify`.

Its stream belongs to the caller's event loop, and its listeners can read only DSPy's own adapters.
So a run is watched, and what it sends is handed over from the place where DSPy called it.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import dspy
from dspy.streaming import StreamResponse

from stratagem.runtime.bridge.calls import is_streamified
from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.parts import roles_of
from stratagem.runtime.lm.adapter.lean import LeanAdapter
from stratagem.runtime.lm.deltas import Delta
from stratagem.runtime.lm.metering import chosen_adapter
from stratagem.runtime.run.program import streamed
from stratagem.runtime.run.watching import Watch

Call = Callable[[], Awaitable[Any]]


def is_called_by_streamify() -> bool:
    return is_streamified() and not isinstance(dspy.settings.send_stream, _Relay)


def streamified(pattern: dspy.Module, call: Call) -> Any:
    """Run the pattern and forward its events. DSPy calls this in one of anyio's threads."""
    from anyio.from_thread import run

    events = _watched(pattern, call)
    for event in events:
        run(dspy.settings.send_stream.send, event)
    return events.result


async def streamified_async(pattern: dspy.Module, call: Call) -> Any:
    events = _watched(pattern, call)
    async for event in events:
        await dspy.settings.send_stream.send(event)
    return events.result


class _Relay:
    """Stands in for DSPy's stream, and can be sent to from any thread or loop."""

    def __init__(self, send: Callable[[Any], None]) -> None:
        self._send = send

    async def send(self, message: Any) -> None:
        self._send(message)


def _watched(pattern: dspy.Module, call: Call) -> Watch[Any]:
    roles = list(roles_of(pattern).values())
    listeners = {
        listener.signature_field_name: listener
        for listener in dspy.settings.stream_listeners or ()
        if any(listener.predict is role for role in roles)
    }
    is_lean = isinstance(chosen_adapter(), LeanAdapter | None)
    watcher = current().watcher

    async def run(send: Callable[[Any], None]) -> Any:
        def respond(field: str, text: str, *, is_last: bool) -> None:
            listener = listeners[field]
            listener.stream_start = listener.stream_end = True  # It has nothing to add itself.
            send(StreamResponse(listener.predict_name, field, text, is_last))

        def pass_on(delta: Delta) -> None:
            if delta.restart:  # A chunk can't be taken back, so the draft is ended.
                respond(delta.field, "", is_last=True)
            respond(delta.field, delta.text, is_last=False)

        with using(current().but(watcher=watcher), send_stream=_Relay(send)):
            if not (listeners and is_lean):
                return await call()
            prediction = await streamed(call, listeners, pass_on)
        for field in listeners:
            respond(field, "", is_last=True)
        return prediction

    return Watch(run)
