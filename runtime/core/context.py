"""All that surrounds a request, as one object."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import dspy

from stratagem.runtime.bridge.converters import thread_local_overrides
from stratagem.runtime.core.held_out import HeldOut
from stratagem.runtime.core.journal import Journal
from stratagem.runtime.core.ledger import Ledger
from stratagem.runtime.core.position import Position
from stratagem.runtime.core.record import Step
from stratagem.runtime.core.response_cache import StoredReplies
from stratagem.runtime.core.writes import WriteLog

_KEY = "stratagem"


class StreamListener(Protocol):
    """Takes the chunks of a reply as the model writes them."""

    def restart(self) -> None:
        """A repair or a retry is about to begin the reply anew."""

    async def send(self, chunk: Any) -> None: ...


class AnswerStream(Protocol):
    """Passes on a program's outputs as they are written."""

    def listening(self, signature: Any) -> AbstractContextManager[StreamListener | None]:
        """The listener for one role's reply, if that may hold any of the outputs."""


class StoredVectors(Protocol):
    """The embeddings that a search has made, by their texts."""

    def find(self, embedder: Any, texts: Sequence[str]) -> dict[str, Any]: ...

    def save(self, embedder: Any, vectors: Mapping[str, Any]) -> None: ...


@dataclass(frozen=True)
class Resumed:
    """A paused run's journal, and the seconds that it had taken."""

    journal: Journal
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Context:
    """What the blocks around the running code have set up. A block changes it by `using`.

    Attributes:
        ledger: What the innermost block has spent. It leads to those of all the budgets around it.
        position: Which branch of a pattern's run this is. It is None outside any pattern.
        writes: The tool calls with side effects that the outermost run has made.
        journal: What the outermost run, or the tool call around this block, has done so far.
        resumed: Set for a run that is about to be resumed.
        unattended: Set in a search or an evaluation, where nobody can approve a call.
        withheld: Set where no tool with side effects may run. It gets those that were asked for.
        provided: The caller's values for tools.
        provider: The `provide` block that gave them.
        bound: Those of them that a paused run's state is bound to.
        call_id: The id of the tool call around this block.
        no_pause_in: The name of a tool around this block that a resumed run would run again.
        speculative: Set where no new call to an undeclared tool may be made. It gets their names.
        media: Images, audio and files from tools, as a further input for every predictor.
        sample: Set where requests are samples, to a name that no other sample has.
        held_out: Set in a search, to the example whose own demos must not be shown.
        notes: Further inputs for every predictor, such as the lessons of earlier attempts.
        watcher: Is told each step of a run as it ends.
        stream_listener: Is given replies as they are written.
        answer_stream: Is told which role is asked, if the caller streams the outputs.
        stored_replies: Where a search looks for a reply before it pays, and saves it afterwards.
        stored_vectors: The same for embeddings.
        replies: A list for a block that wants the model's replies as the server gave them.
        requests: A list for the step around this block, which gets each request and its reply.
        recorder: Set in a plain module's run, where each predictor call becomes a step.
        cache_keys: A list for each block that wants to know the cache keys of its requests.
    """

    ledger: Ledger | None = None
    position: Position | None = None
    writes: WriteLog | None = None
    journal: Journal | None = None
    resumed: Resumed | None = None
    unattended: bool = False
    withheld: list[Any] | None = None
    provided: Mapping[str, Any] = field(default_factory=dict, repr=False)
    provider: Any = field(default=None, repr=False)
    bound: Mapping[str, Any] = field(default_factory=dict, repr=False)
    call_id: str | None = None
    no_pause_in: str | None = None
    speculative: list[str] | None = None
    media: Sequence[Any] = ()
    sample: str | None = None
    held_out: HeldOut | None = None
    notes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    watcher: Callable[[Step], None] | None = None
    stream_listener: StreamListener | None = None
    answer_stream: AnswerStream | None = None
    stored_replies: StoredReplies | None = None
    stored_vectors: StoredVectors | None = None
    replies: list[Any] | None = None
    requests: list[Any] | None = None
    recorder: Any = None
    cache_keys: tuple[list[str], ...] = ()

    @property
    def in_a_pattern(self) -> bool:
        return self.position is not None

    @property
    def position_name(self) -> str:
        return self.position.name if self.position else ""

    def but(self, **changes: Any) -> "Context":
        """A copy with these changes. `dataclasses.replace` takes too long for every request."""
        changed = object.__new__(Context)
        vars(changed).update(vars(self), **changes)
        return changed


_OUTSIDE = Context()


def current() -> Context:
    # It lives in DSPy's settings, not in a variable of ours, so that DSPy's thread pools see it.
    context: Context = thread_local_overrides.get().get(_KEY, _OUTSIDE)
    return context


def using(context: Context, **dspy_settings: Any) -> AbstractContextManager[None]:
    """Run a block in this context, as in `using(current().but(notes={}))`."""
    block: AbstractContextManager[None] = dspy.context(**{_KEY: context}, **dspy_settings)
    return block
