"""A role: one predictor of a pattern, made from the user's task and the role's own signature."""

import copy
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import dspy

from stratagem.runtime.core.checks import check_function
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.loops import off_loop
from stratagem.runtime.core.task import (
    MARKS,
    description,
    is_optional,
    label_set,
    own_instructions,
    unused_name,
)
from stratagem.runtime.core.text import jsonable
from stratagem.runtime.core.values import as_read
from stratagem.runtime.lm.adapter.fenced import fenced_by_default, is_code, mark_of, marked
from stratagem.runtime.lm.adapter.plain_text import is_plain_text, reasoning_fields, with_plain_text
from stratagem.runtime.lm.adapter.prompt import task_in_words
from stratagem.runtime.lm.adapter.reply import UNLISTED, form_of
from stratagem.runtime.retrieval.vectors import Embedder
from stratagem.runtime.run.nearest_demos import DemoIndex, Shortlist, shortlists, text_in
from stratagem.signatures.turns import Turn

_FLAGS = ("covering", "shortlist")  # Saved only if set.
_MIN_LABEL_LENGTH = 4  # Labels such as 5, B or no would match inputs by chance.


class _Renamed(dict[str, str]):
    def __missing__(self, name: str) -> str:
        return name


@dataclass(frozen=True)
class Wording:
    """The two parts of a role's instructions, as they were before any optimizer changed them."""

    task: str
    role: str

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.task, self.role]))


class Role(dspy.Predict):
    """A predictor that sees the task's instructions and inputs, and then fields of its own.

    Args:
        task: The user's signature.
        signature: The role's instruction and fields. Where the task has a field of the same
            name, the role's is renamed in the prompt; `Run.ask` still knows it by its own name.
        answers: Whether the task's outputs follow the role's.
        reviews: Whether it is shown answers, and so must be told what the task asks of them.
        **config: Generation options, as for `dspy.Predict`.

    Attributes:
        nearest: If set, each call shows only so many of `demos`: those most like its input.
        covering: Whether those are chosen to cover the input's words together, by BM25.
        shortlist: Whether a label must then be one of those demos', or one that no demo has.
        embedder: What similarity is measured with. By default, BM25.
        renamed: The prompt's name for each of the role's fields. It holds those that differ.
    """

    def __init__(
        self,
        task: type[dspy.Signature],
        signature: type[dspy.Signature] | None = None,
        *,
        answers: bool = False,
        reviews: bool = False,
        **config: Any,
    ) -> None:
        own = signature.fields if signature else {}
        taken = own.keys() | task.fields.keys()
        renamed = _Renamed({name: unused_name(name, taken) for name in own if name in task.fields})
        fields = {
            **task.input_fields,
            **{renamed[name]: field for name, field in own.items()},
            **(task.output_fields if answers else {}),
        }
        wording = Wording(
            task=task_in_words(task) if reviews else own_instructions(task),
            role=own_instructions(signature) if signature else "",
        )
        merged = dspy.make_signature(copy.deepcopy(fields), str(wording) or None)
        code = [name for name, field in merged.output_fields.items() if is_code(field)]
        merged = fenced_by_default(merged, code)
        form_of(merged)  # Refuse an output type now, not at the first call.
        super().__init__(merged, **config)
        self.renamed = renamed
        self._own_fields = [renamed[name] for name in own]
        self._untuned = wording
        self.nearest: int | None = None
        self.covering = self.shortlist = False
        self.embedder: Embedder | None = None
        self._index = DemoIndex()
        self._task_inputs = list(task.input_fields)
        self._task_labels = [
            name
            for name, field in task.output_fields.items()
            if any(len(str(label)) >= _MIN_LABEL_LENGTH for label in label_set(field))
        ]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "embedder" and value is not None:
            check_function(name, value, such_as="local_embedder()")
        super().__setattr__(name, value)

    @property
    def reply_forms(self) -> tuple[str, ...]:
        """The values that `reply_form` can take. "text" needs reasoning before the answers."""
        return ("json", "text") if reasoning_fields(self.signature, self._own_fields) else ("json",)

    @property
    def reply_form(self) -> Literal["json", "text"]:
        """The form of the reply: "json", or "text" for plain reasoning and a line per answer."""
        return "text" if any(map(is_plain_text, self.signature.output_fields.values())) else "json"

    @reply_form.setter
    def reply_form(self, form: Literal["json", "text"]) -> None:
        if form not in self.reply_forms:
            raise InputError(
                f"This role's reply_form must be {' or '.join(map(repr, self.reply_forms))}, not "
                f"{form!r}. 'text' needs an output of reasoning before the answers, and no code "
                "or tool calls."
            )
        names = reasoning_fields(self.signature, self._own_fields) if form == "text" else []
        self.signature: Any = with_plain_text(self.signature, names)

    def demo(self, task_fields: Mapping[str, Any], /, **own_fields: Any) -> dspy.Example:
        """Return a demo for this role, from the task's fields and the role's own."""
        values = {**task_fields, **self._in_prompt(own_fields)}
        names = [*self.signature.fields, *MARKS]
        shown = {name: values[name] for name in names if name in values}
        return dspy.Example(shown).with_inputs(*self.signature.input_fields)

    def narrowed(self, **types: Any) -> Any:
        """Return the signature with stricter types for some of the role's own outputs."""
        return _narrowed(self.signature, tuple(self._in_prompt(types).items()))

    def forward(self, **inputs: Any) -> Any:
        inputs = complete_inputs(self, inputs)
        if self.nearest and "demos" not in inputs:
            inputs = self._with_nearest_demos(inputs)
        return dspy.Predict.forward(self, **inputs)

    async def aforward(self, **inputs: Any) -> Any:
        inputs = complete_inputs(self, inputs)
        if self.nearest and "demos" not in inputs:
            inputs = await off_loop(functools.partial(self._with_nearest_demos, inputs))
        return await super().aforward(**inputs)

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        state = {**super().dump_state(json_mode), "nearest": self.nearest}
        state |= {name: True for name in _FLAGS if getattr(self, name)}
        if fenced := [name for name, f in self.signature.output_fields.items() if mark_of(f)]:
            state["fenced"] = fenced
        if self.reply_form != "json":
            state["reply_form"] = self.reply_form
        if json_mode:
            state["demos"] = jsonable([self._with_outputs_as_read(demo) for demo in self.demos])
        return state

    def load_state(self, state: dict[str, Any], **options: Any) -> "Role":
        lm, state = self.lm, dict(state)
        fenced, reply_form = state.pop("fenced", ()), state.pop("reply_form", "json")
        super().load_state(dict.fromkeys(_FLAGS, False) | state, **options)
        marks = {name: name in fenced for name in self.signature.output_fields}
        self.signature = marked(self.signature, marks)
        self.reply_form = reply_form
        self.lm: Any = self.lm or lm  # Our models are never saved, so keep the one that is set.
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Role":
        memo[id(self.embedder)] = self.embedder  # It is a model, which copies share.
        copied = memo[id(self)] = object.__new__(type(self))
        copied.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return copied

    def _with_outputs_as_read(self, demo: Any) -> dict[str, Any]:
        outputs = self.signature.output_fields
        return {k: as_read(v) if k in outputs else v for k, v in dict(demo).items()}

    def _in_prompt(self, own_fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return the role's own fields under the names that they have in the prompt."""

        def turn(item: Any) -> Any:
            if not isinstance(item, Turn):
                return item
            return item.model_copy(update={"reply": self._in_prompt(item.reply)})

        return {
            self.renamed[name]: list(map(turn, value)) if isinstance(value, list) else value
            for name, value in own_fields.items()
        }

    def _with_nearest_demos(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if not (demos := list(self.demos)) or not self.nearest:
            return inputs
        names = self._task_inputs  # Not the role's own, so that a loop keeps its demos.
        # A label's name often has the word that the few demos of that label lack.
        fields = names if self.embedder and not self.covering else [*names, *self._task_labels]
        nearest = self._index.select(
            demos,
            fields,
            text_in(inputs, names),
            self.nearest,
            embedder=self.embedder,
            covering=self.covering,
        )
        signature = inputs.get("signature") or self.signature
        if self.shortlist and (narrowed := shortlists(signature, nearest, demos)):
            inputs = inputs | {"signature": _shortlisted(signature, narrowed)}
        return inputs | {"demos": nearest}


def complete_inputs(predictor: dspy.Predict, inputs: dict[str, Any]) -> dict[str, Any]:
    """Fill in the defaults. Raise InputError if a required input is missing, where DSPy warns."""
    fields = (inputs.get("signature") or predictor.signature).input_fields
    absent = {name: field for name, field in fields.items() if name not in inputs}
    own_names = {shown: own for own, shown in getattr(predictor, "renamed", {}).items()}
    if missing := [own_names.get(k, k) for k, field in absent.items() if not is_optional(field)]:
        raise InputError(
            f"A role was called without its input {', '.join(map(repr, missing))}. Pass it, as "
            f"in run.ask(role, {missing[0]}=...), or give the field a default."
        )
    return inputs | {
        name: field.get_default(call_default_factory=True)
        for name, field in absent.items()
        if not field.is_required()
    }


@functools.lru_cache(maxsize=256)
def _narrowed(signature: Any, types: tuple[tuple[str, Any], ...]) -> Any:
    for name, annotation in types:
        signature = signature.with_updated_fields(name, type_=annotation)
    return signature


@functools.lru_cache(maxsize=256)
def _shortlisted(signature: Any, narrowed: tuple[Shortlist, ...]) -> Any:
    """A small model follows its demos better if no list of labels competes with them."""
    for name, labels, unshown in narrowed:
        extra: dict[str, Any] = {UNLISTED: all(isinstance(x, str) for x in get_args(labels))}
        if unshown and extra[UNLISTED]:
            others = " or ".join(json.dumps(label, ensure_ascii=False) for label in unshown)
            own = description(signature.output_fields[name])
            extra["desc"] = f"{own} It may also be {others}.".lstrip()
        signature = signature.with_updated_fields(name, type_=labels, **extra)
    return signature
