"""The promises that make a pattern fit for customers, as tests."""

import asyncio
from collections.abc import Callable
from typing import Any

import dspy

from stratagem.modules.react import ReAct
from stratagem.runtime.authoring.resumption import resume
from stratagem.runtime.core.errors import ApprovalNeeded, InputError
from stratagem.runtime.core.text import text_of
from stratagem.runtime.lm.deltas import Delta
from stratagem.runtime.run.watching import stream
from stratagem.runtime.tools.provided import Provided, provide
from stratagem.runtime.tools.tool import Tool, tools_within
from stratagem.testing.scripted import Call, ScriptedModel
from stratagem.testing.subject import Subject

_TASK = "question -> answer: int"


class CustomerContract(Subject):
    def test_holds_a_conversation(self) -> None:
        program = self.make("question, chat: dspy.History -> answer: int")
        earlier = [
            {"question": "The first question?", "answer": 7171},
            {"role": "user", "content": "The second question?"},
            {"role": "assistant", "content": "It is 7272."},
        ]
        first = self._ask(program, question="The third?", chat=dspy.History(messages=earlier))
        history = dspy.History.model_validate_json(first.run.history.model_dump_json())
        assert history.messages[:-1] == earlier
        assert history.messages[-1]["answer"] == first.answer
        self._ask(program, model := ScriptedModel(self.reply), question="Now?", chat=history)
        asked = [call.text for call in model.calls if "Now?" in call.text]
        said = ("The first question?", "7171", "The second question?", "7272", "The third?")
        assert asked
        assert all(text in prompt for prompt in asked for text in said)

    def test_streams_pieces_that_add_up_to_the_answer(self) -> None:
        program = self.make("question -> answer: Literal['mine']")

        async def awaited(events: Any) -> list[Any]:
            return [event async for event in events]

        ways: list[Callable[[Any], list[Any]]] = [list, lambda events: asyncio.run(awaited(events))]
        for collect in ways:
            with dspy.context(lm=ScriptedModel(self.reply)):
                events, text = stream(program, question="How many?"), ""
            for event in collect(events):
                if isinstance(event, Delta):
                    text = event.text if event.restart else text + event.text
            assert text == events.result.answer == "mine"

    def test_passes_on_provided_values_and_shows_them_to_no_model(self) -> None:
        users: list[str] = []

        def note(user: Provided[str]) -> str:
            users.append(user)
            return "Noted."

        model, program = self._calling(Tool(note))
        try:
            self._ask(program, model)
        except InputError:
            assert not model.calls
        else:
            raise AssertionError("A missing value was not asked for.")
        with provide(user="only the caller's"):
            out = self._ask(program, model)
        assert set(users) == {"only the caller's"}
        assert "only the caller's" not in text_of(
            [[repr(c.request) for c in model.calls], repr(out.run)]
        )

    def test_pauses_and_resumes_without_doing_anything_twice(self) -> None:
        """Require approval for the pattern's own tools, and for one that follows it."""
        made: list[str] = []

        def note() -> str:
            made.append("note")
            return "Noted."

        model, program = self._calling(Tool(note))
        expected = self._ask(program, model).run.usage
        model, program = self._calling(Tool(note, approval=True))
        own = {
            id(tool): tool for tool in tools_within(program) if not (tool.approval or tool._module)
        }
        made.clear()
        for tool in own.values():
            tool.approval = True
        try:
            out, pauses = self._approving_all(program, model)
        finally:
            for tool in own.values():
                tool.approval = False
        assert pauses
        assert made == ["note"]
        assert out.run.usage == expected
        assert len(model.calls) == expected.calls

    def _approving_all(self, program: Any, model: ScriptedModel) -> tuple[Any, int]:
        state, pauses = None, 0
        with dspy.context(lm=model):
            while True:
                try:
                    if state is None:
                        return program(question="How many?"), pauses
                    return resume(program, state, approve=True), pauses
                except ApprovalNeeded as paused:
                    state, pauses = paused.state, pauses + 1

    def _calling(self, tool: Tool) -> tuple[ScriptedModel, Any]:
        """Return an agent that calls the pattern as a tool, then this tool, and then answers."""
        actions = [
            [{"tool": "subject", "args": {"question": "How many?"}}],
            [{"tool": tool.name, "args": {}}],
            {"outcome": 0},
        ]

        def reply(call: Call) -> Any:
            if '"subject"' not in call.messages[0].text:
                return self.reply(call)
            return {"thought": "", "action": actions[len(call.messages) // 2 - 1]}

        self._ask(subject := self.make(_TASK))  # A pattern may prepare itself on first use.
        tools = [Tool(subject, name="subject"), tool]
        return ScriptedModel(reply), ReAct("question -> outcome: int", tools=tools)
