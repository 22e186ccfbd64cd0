"""The prompt: a short system message, demos as chat turns, and the bare input last."""

from collections.abc import Sequence

import dspy

from stratagem.runtime.bridge.converters import Prompt
from stratagem.runtime.core.history import Entry, entries_of, history_inputs
from stratagem.runtime.core.task import description, label_set, own_instructions
from stratagem.runtime.core.text import as_text, jsonable
from stratagem.runtime.lm.adapter.conversation import Transcript, add_earlier_turns, system_texts
from stratagem.runtime.lm.adapter.messages import Values, demo_messages, input_pieces, turn_messages
from stratagem.runtime.lm.adapter.native import with_call_ids
from stratagem.runtime.lm.adapter.reply import form_of
from stratagem.signatures.turns import Turn

_EXAMPLE, _REAL = "An example conversation:", "The real conversation starts here:"
_ABOUT_EXAMPLES = "The example conversations are with other people. Use no fact from them."


def build_prompt(
    signature: type[dspy.Signature], demos: Sequence[Values], inputs: Values
) -> Prompt:
    transcript, system = Transcript(), [system_message(signature)]
    shown = [demo for demo in demos if _has_both_sides(signature, demo)]
    needs_headings = bool(shown and history_inputs(signature))
    for demo in shown:
        transcript.tell([_EXAMPLE] if needs_headings else [])
        _add_question(transcript, signature, demo, is_demo=True)
        transcript.reply(*demo_messages(signature, demo))
    if needs_headings:
        system.append(_ABOUT_EXAMPLES)
        transcript.tell([_REAL])
    _add_question(transcript, signature, inputs, is_demo=False)
    system += system_texts(signature, _entries(signature, inputs))
    messages = transcript.messages
    if form_of(signature).native:
        messages = with_call_ids(messages)
    return Prompt(system="\n".join(system), messages=tuple(messages))


def instruction_of(signature: type[dspy.Signature]) -> str:
    inputs, outputs = (
        " and ".join(fields) for fields in (signature.input_fields, signature.output_fields)
    )
    return own_instructions(signature) or f"Given the {inputs}, give the {outputs}."


def system_message(signature: type[dspy.Signature]) -> str:
    lines = [instruction_of(signature)]
    lines += [
        f"{name}: {text}"
        for name, field in signature.fields.items()
        if (text := description(field))
    ]
    return "\n".join(filter(None, [*lines, form_of(signature).instruction]))


def task_in_words(task: type[dspy.Signature]) -> str:
    """Describe the task for a role that does not perform it itself."""
    lines = [f"The task: {instruction_of(task)}"]
    for name, field in task.output_fields.items():
        labels = ", ".join(map(as_text, label_set(field)))
        if rules := list(filter(None, [description(field), labels and f"one of {labels}"])):
            lines.append(f"Its {name}: {'; '.join(rules)}")
    return "\n".join(lines)


def _add_question(
    transcript: Transcript, signature: type[dspy.Signature], values: Values, *, is_demo: bool
) -> None:
    """Add the user's turn, after any `dspy.History` and before any `list[Turn]`."""
    fields = signature.input_fields
    loops = [name for name, field in fields.items() if field.annotation == list[Turn]]
    names = [name for name in fields if name not in history_inputs(signature) + loops]
    add_earlier_turns(transcript, signature, names, _entries(signature, values))
    transcript.tell(input_pieces(names, values))
    transcript.end()
    for turn in (turn for name in loops for turn in values.get(name) or ()):
        # A demo's turn is shown as an artifact would hold it.
        turn = turn if isinstance(turn, Turn) and not is_demo else Turn(**jsonable(turn))
        transcript.reply(*turn_messages(signature, turn))


def _entries(signature: type[dspy.Signature], values: Values) -> list[Entry]:
    return [entry for name in history_inputs(signature) for entry in entries_of(values.get(name))]


def _has_both_sides(signature: type[dspy.Signature], demo: Values) -> bool:
    sides = signature.input_fields, signature.output_fields
    return all(any(name in demo for name in side) for side in sides)
