"""What a contract's tests know of the pattern under test."""

from typing import Any

import dspy

from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.core.task import SignatureLike
from stratagem.testing.scripted import Call, ScriptedModel


class Subject:
    def make(self, signature: SignatureLike, **options: Any) -> Pattern:
        """Return the pattern under test. `options` may hold a budget."""
        raise NotImplementedError

    def reply(self, call: Call) -> Any:
        """Return the model's reply. It must depend on the call alone, and end the loop."""
        return call.valid_reply()

    def supplies(self) -> dict[str, Any]:
        """Return what `load` needs besides the file, such as tools."""
        return {}

    def _ask(self, program: Any, model: ScriptedModel | None = None, **inputs: Any) -> Any:
        with dspy.context(lm=model or ScriptedModel(self.reply)):
            return program(**(inputs or {"question": "How many?"}))

    def _prompts(self, program: Any, **inputs: Any) -> list[str]:
        """Return the requests of a second call, since a pattern may prepare on first use."""
        self._ask(program, question="An earlier caller's?")
        self._ask(program, model := ScriptedModel(self.reply), **inputs)
        assert not any("An earlier caller's?" in call.text for call in model.calls)
        return sorted(repr(call.request) for call in model.calls)

    def _error(self, kind: type[Exception], program: Any, model: ScriptedModel) -> Any:
        try:
            answer = self._ask(program, model)
        except kind as error:
            return error
        raise AssertionError(f"Expected {kind.__name__}, but got the answer {answer}.")
