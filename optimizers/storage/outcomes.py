"""An outcome as JSON, for the other workers on a search."""

from dataclasses import asdict
from typing import Any

import dspy

from stratagem.optimizers.scoring.grades import FieldScore
from stratagem.optimizers.scoring.running import Outcome, RoleDemo
from stratagem.runtime.core.errors import InputError, StratagemError
from stratagem.runtime.core.messages import PromptMessage
from stratagem.runtime.core.record import Usage
from stratagem.runtime.core.text import jsonable, text_of


def outcome_as_json(outcome: Outcome) -> dict[str, Any]:
    def plain(fields: Any) -> dict[str, Any]:
        return {name: _plain(value) for name, value in dict(fields).items()}

    return {
        "prediction": None if outcome.prediction is None else plain(outcome.prediction),
        "score": outcome.score,
        "error": outcome.error and (str(outcome.error) or repr(outcome.error)),
        "usage": asdict(outcome.usage),
        "uncached": asdict(outcome.uncached),
        "seconds": outcome.seconds,
        "saw_gold": outcome.saw_gold,
        # Left out where it can be, since a worker of an earlier release refuses unknown keys.
        **({"overflowed": True} if outcome.overflowed else {}),
        **({} if outcome.confidence is None else {"confidence": outcome.confidence}),
        **({"feedback": outcome.feedback} if outcome.feedback else {}),
        **({"fields": outcome.fields} if outcome.fields else {}),
        "demos": [(role, plain(fields)) for role, fields in outcome.demos],
        "prompts": outcome.prompts,
    }


def _plain(value: Any) -> Any:
    try:
        return jsonable(value)
    except InputError:
        return text_of(value)


def outcome_from_json(data: dict[str, Any], example: dspy.Example) -> Outcome:
    def own(fields: dict[str, Any]) -> dict[str, Any]:
        """An input such as an image must stay the object that it is."""
        same = {k: v for k, v in example.items() if k in fields and fields[k] == _plain(v)}
        return fields | same

    rebuilt: dict[str, Any] = {
        "prediction": None if data["prediction"] is None else dspy.Prediction(data["prediction"]),
        "error": data["error"] and StratagemError(data["error"]),
        "usage": Usage(**data["usage"]),
        "uncached": Usage(**data["uncached"]),
        "prompts": [[PromptMessage(*each) for each in prompt] for prompt in data["prompts"]],
        "fields": [FieldScore(*each) for each in data.get("fields", ())],
        "demos": [RoleDemo(role, own(fields)) for role, fields in data["demos"]],
    }
    return Outcome(example=example, **data | rebuilt)
