"""The adapter itself: one request under a schema, and bounded repairs."""

import functools
import json
import re
import weakref
from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import dspy
from dspy.lm15 import Config, Message, RefusalPart, Request, Response, ThinkingPart

from stratagem.runtime.bridge.converters import CLIENT_KEYS, Prompt, build_request, response_text
from stratagem.runtime.bridge.providers import is_unlisted
from stratagem.runtime.core.checks import check_count
from stratagem.runtime.core.citations import checking_quotes
from stratagem.runtime.core.error_messages import without_quotations
from stratagem.runtime.core.errors import ReplyError
from stratagem.runtime.core.limits import MAX_REPLY_LENGTH
from stratagem.runtime.core.text import as_text
from stratagem.runtime.core.values import as_read
from stratagem.runtime.lm.adapter.plain_text import with_plain_text
from stratagem.runtime.lm.adapter.prompt import build_prompt
from stratagem.runtime.lm.adapter.reply import UnreadableError, form_of
from stratagem.runtime.lm.adapter.thinking import without_thinking
from stratagem.signatures.react import MAX_PARALLEL_CALLS

Fields = dict[str, Any]


@dataclass(frozen=True)
class _Outgoing:
    """A request, and the options for sending it."""

    request: Request
    options: Fields


@dataclass(frozen=True)
class _Formatted:
    """Generation options, without and with a reply format."""

    plain: Config
    reply_format: Fields
    config: Config


_last_formatted: weakref.WeakKeyDictionary[type, _Formatted] = weakref.WeakKeyDictionary()

_Dialogue = Generator[_Outgoing, Response, None]

_REFUSALS = (dspy.LMInvalidRequestError, dspy.LMUnsupportedFeatureError)
_refused: set[tuple[Any, ...]] = set()

_NATIVE_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")
_MAX_ECHO_LENGTH = 2000
_CUT_OFF_ECHO = 200
CUT_OFF = "it was cut off at the token limit"
_ONLY_THINKING = "it is empty, apart from its thinking"
_REMEDIES = {
    CUT_OFF: "Raise max_tokens.",
    _ONLY_THINKING: (
        "The server put all of it in reasoning_content. Check the server's --reasoning-parser "
        "(vLLM, SGLang) or --reasoning-format (llama.cpp), or turn thinking off."
    ),
}


class LeanAdapter(dspy.Adapter):
    """Short, prefix-stable prompts, with the reply's schema in `response_format`.

    Patterns use it unless an adapter is configured. Other DSPy programs can use it too, though
    it makes native tool calls only for `ReAct`.

    Args:
        repairs: How many times the model is told what was wrong with a reply and asked again.
    """

    def __init__(self, *, repairs: int = 2) -> None:
        check_count("repairs", repairs, least=0)
        super().__init__()
        self.repairs = repairs

    def format(
        self, signature: type[dspy.Signature], demos: list[Fields], inputs: Fields
    ) -> Prompt:
        return build_prompt(signature, demos, inputs)

    def parse(self, signature: type[dspy.Signature], completion: str) -> Fields:
        try:
            return form_of(signature).read(completion)
        except UnreadableError as problem:
            raise ReplyError(str(problem), signature, completion) from None

    def format_field_with_value(self, fields_with_values: Mapping[Any, Any], **_: Any) -> str:
        """Return the text of a reply with these fields, which DSPy's `DummyLM` needs."""
        return as_text({field.name: as_read(value) for field, value in fields_with_values.items()})

    def __call__(
        self,
        lm: dspy.BaseLM,
        lm_kwargs: Fields,
        signature: type[dspy.Signature],
        demos: list[Fields],
        inputs: Fields,
    ) -> list[Fields]:
        answers: list[Fields] = []
        dialogue = self._dialogue(lm, lm_kwargs, signature, demos, inputs, answers)
        outcome: Any = None
        while turn := _advance(dialogue, outcome):
            try:
                outcome = lm(turn.request, **turn.options)
            except _REFUSALS as error:
                outcome = error
        return answers

    async def acall(
        self,
        lm: dspy.BaseLM,
        lm_kwargs: Fields,
        signature: type[dspy.Signature],
        demos: list[Fields],
        inputs: Fields,
    ) -> list[Fields]:
        answers: list[Fields] = []
        dialogue = self._dialogue(lm, lm_kwargs, signature, demos, inputs, answers)
        outcome: Any = None
        while turn := _advance(dialogue, outcome):
            try:
                outcome = await lm.acall(turn.request, **turn.options)
            except _REFUSALS as error:
                outcome = error
        return answers

    def _dialogue(
        self,
        lm: dspy.BaseLM,
        lm_kwargs: Fields,
        signature: type[dspy.Signature],
        demos: list[Fields],
        inputs: Fields,
        answers: list[Fields],
    ) -> _Dialogue:
        """Yield requests and receive their responses, until `answers` is filled."""
        lm_kwargs = {key: value for key, value in lm_kwargs.items() if key not in _NATIVE_TOOLS}
        opening = build_request(lm, self.format(signature, demos, inputs), lm_kwargs)
        if native := form_of(signature).native:
            opening = replace(opening, tools=native.tools)
        else:
            opening = _constrained(lm, opening, signature)
        for candidate in _candidates(lm, lm_kwargs, opening):
            request, options = candidate.request, candidate.options
            asked: Any = signature
            reasoning = Fields()
            for repairs_left in range(self.repairs, -1, -1):
                response = yield from _sent(lm, request, options)
                try:
                    with checking_quotes(signature, inputs):
                        answers.append(reasoning | self._accept(asked, response))
                    break
                except ReplyError as problem:
                    if _refusal(response) or not repairs_left:
                        raise unusable(signature, problem.message, problem.lm_response) from None
                    if usable := _usable_reasoning(asked, problem):
                        asked, reasoning = _without(asked, tuple(usable)), usable
                        request = _constrained(
                            lm, _asking_for_answers(request, problem, asked), asked
                        )
                    else:
                        request = _with_correction(request, problem, asked)

    def _accept(self, signature: type[dspy.Signature], response: Response) -> Fields:
        text = response_text(response) or ""
        if response.finish_reason == "length" and not form_of(signature).holds_whole_code(text):
            raise ReplyError(CUT_OFF, signature, text)
        if response.finish_reason == "error":
            raise ReplyError("the server rejected its tool call as malformed", signature, text)
        if refusal := _refusal(response):
            raise ReplyError(f"it was a refusal ({refusal})", signature, text)
        if (native := form_of(signature).native) and response.tool_calls:
            first, *others = response.tool_calls
            if first.name == native.answer_tool and not others:
                return self.parse(signature, json.dumps(first.input, ensure_ascii=False))
            if any(call.name == native.answer_tool for call in response.tool_calls):
                raise ReplyError("it answers before its calls have results", signature, text)
            if len(response.tool_calls) > MAX_PARALLEL_CALLS:
                raise ReplyError(
                    f"it makes over {MAX_PARALLEL_CALLS} calls at once", signature, text
                )
            return native.read_calls(response.message)
        if not text.strip() and (thinking := response.message.parts_of(ThinkingPart)):
            return self._parse_thinking(signature, "".join(part.text for part in thinking))
        return self.parse(signature, text)

    def _parse_thinking(self, signature: type[dspy.Signature], thinking: str) -> Fields:
        """A server may take a whole reply for thinking. An object amid prose is only a draft."""
        try:
            is_a_reply = isinstance(json.loads(thinking), dict)
        except (ValueError, RecursionError):
            is_a_reply = False
        if not is_a_reply:
            raise ReplyError(_ONLY_THINKING, signature)
        return self.parse(signature, thinking)


def unusable(signature: type[dspy.Signature], problem: str, reply: str = "") -> ReplyError:
    remedy = _REMEDIES.get(problem, "Add demos, or use a stronger model.")
    return ReplyError(f"The model's reply can't be used: {problem}. {remedy}", signature, reply)


def _advance(dialogue: _Dialogue, outcome: Any) -> _Outgoing | None:
    try:
        return dialogue.throw(outcome) if isinstance(outcome, Exception) else dialogue.send(outcome)
    except StopIteration:
        return None


def _sent(lm: dspy.BaseLM, request: Request, options: Fields) -> Generator[Any, Response, Response]:
    """Return the response, retrying a DSPy model without a schema that its server refuses."""
    is_stock = isinstance(lm.engine, str) or getattr(lm.engine, "is_stock", False)
    if (reply_format := request.config.response_format) and is_stock:
        key = lm.model, lm.kwargs.get("api_base"), json.dumps(reply_format)
        if key not in _refused:
            try:
                return (yield _Outgoing(request, options))
            except _REFUSALS as error:
                said = without_quotations(str(error), request)
                if not re.search(r"schema|response.format", said, re.IGNORECASE):
                    raise
                _refused.add(key)
        request = replace(request, config=replace(request.config, response_format=None))
    return (yield _Outgoing(request, options))


def _constrained(lm: dspy.BaseLM, request: Request, signature: type[dspy.Signature]) -> Request:
    """Return the request with the strictest `response_format` that the form and the model allow."""
    form = form_of(signature)
    takes_schema = lm.supports_response_schema or is_unlisted(lm)
    is_supported = takes_schema or "response_format" in lm.supported_params
    if form.fenced or form.text or not is_supported:
        return request
    reply_format = form.response_format if takes_schema else {"type": "json_object"}
    return replace(request, config=_with_format(request.config, reply_format, signature))


def _with_format(plain: Config, reply_format: Fields, signature: type[dspy.Signature]) -> Config:
    """A `Config` checks its whole schema when it is made, so a signature's last one is reused."""
    last = _last_formatted.get(signature)
    if last is None or last.reply_format is not reply_format or last.plain != plain:
        config = replace(plain, response_format=reply_format)
        last = _last_formatted[signature] = _Formatted(plain, reply_format, config)
    return last.config


def _candidates(lm: dspy.BaseLM, lm_kwargs: Fields, request: Request) -> list[_Outgoing]:
    """Return one request for each of DSPy's `n` completions, with the options for sending it."""
    options = {k: v for k, v in lm_kwargs.items() if k in {"cache", "rollout_id", *CLIENT_KEYS}}
    candidates = [_Outgoing(request, options)]
    merged, seed = {**lm.kwargs, **lm_kwargs}, request.config.seed
    for index in range(1, merged.get("n") or 1):
        config = replace(request.config, seed=None if seed is None else seed + index)
        distinct = {**options, "rollout_id": f"{merged.get('rollout_id')}#{index}"}
        candidates.append(_Outgoing(replace(request, config=config), distinct))
    return candidates


def _refusal(response: Response) -> str | None:
    if part := response.message.first(RefusalPart):
        return str(part.text)[:_CUT_OFF_ECHO]
    return "the server's content filter" if response.finish_reason == "content_filter" else None


def _usable_reasoning(signature: Any, problem: ReplyError) -> Fields:
    """Return the valid reasoning of a reply in the text form, so that a repair need not redo it."""
    form, text = form_of(signature).text, without_thinking(problem.lm_response).strip()
    is_text = 0 < len(text) <= MAX_REPLY_LENGTH and not text.startswith("{")
    if not (form and is_text) or problem.message == CUT_OFF:
        return {}
    answers = tuple(name for name in signature.output_fields if name not in form.reasoning)
    try:
        return form_of(_without(signature, answers)).read(json.dumps(form.read(text)[0]))
    except UnreadableError:
        return {}


@functools.lru_cache(maxsize=256)
def _without(signature: Any, names: tuple[str, ...]) -> Any:
    """Return the signature without these fields, in the JSON form."""
    return with_plain_text(functools.reduce(lambda s, name: s.delete(name), names, signature), ())


def _asking_for_answers(request: Request, problem: ReplyError, answers: Any) -> Request:
    turns = (
        Message.assistant(without_thinking(problem.lm_response).strip()),
        Message.user(
            f"Repeat only the conclusion that you reached. {form_of(answers).instruction}"
        ),
    )
    return replace(request, messages=(*request.messages, *turns))


def _with_correction(
    request: Request, problem: ReplyError, signature: type[dspy.Signature]
) -> Request:
    """Return the same request, extended, so that the server's prefix cache still holds."""
    cut_off = problem.message == CUT_OFF
    echo = problem.lm_response[: _CUT_OFF_ECHO if cut_off else _MAX_ECHO_LENGTH].strip()
    wanted = "the code in a fenced block" if form_of(signature).fenced else "the JSON only"
    wanted = "a tool call or the answer" if form_of(signature).native else wanted
    wanted = "your reasoning and then the answer" if form_of(signature).text else wanted
    again = "Reply again, much more briefly." if cut_off else f"Reply again, with {wanted}."
    turns = (
        Message.assistant(echo or "(empty)"),
        Message.user(f"That reply can't be used: {problem.message}. {again}"),
    )
    return replace(request, messages=(*request.messages, *turns))
