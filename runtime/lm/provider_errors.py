"""What servers say when they refuse a request, and what each wording means."""

import re
from enum import Enum, auto
from typing import Any

import dspy

from stratagem.runtime.core.errors import FlaggedError


class Meaning(Enum):
    OVERFLOW = auto()
    FLAGGED = auto()
    THROTTLED = auto()  # A rate limit that is worded like spent credit.
    NO_CREDIT = auto()
    EXCEEDS_RATE_LIMIT = auto()
    NO_SUCH_MODEL = auto()
    BAD_REPLY = auto()
    BAD_TOOL_CALL = auto()
    THIS_SCHEMA = auto()  # The server takes schemas, but not this one.
    ANY_SCHEMA = auto()
    AN_OPTION = auto()


_WORDINGS: dict[Meaning, list[str]] = {
    Meaning.OVERFLOW: [
        "context_length_exceeded|exceeds the context window",  # OpenAI
        "maximum context length|longer than the maximum model length",  # vLLM
        "context length is only",  # vLLM
        "exceed_context_size|exceeds the available context size",  # llama.cpp
        "context size has been exceeded",  # llama.cpp
        "prompt is too long",  # Anthropic
        "exceeds the maximum number of tokens allowed",  # Gemini
        "greater than the context length",  # LM Studio
        "maximum prompt length is",  # xAI
        "range of input length should be",  # DashScope
        "longer than the context length",  # Ollama
        "reduce the length of the messages",  # Groq
        "input is too long for requested model",  # Bedrock
        "longer than the model.s context length",  # SGLang, Together
        "exceeds the maximum allowed length",  # SGLang
        "exceeded model token limit",  # Kimi
    ],
    Meaning.FLAGGED: [
        "content_filter|ResponsibleAIPolicyViolation|content management policy",  # Azure
        "flagged_input|requires moderation|'reasons': ",  # OpenRouter
        "data_inspection_failed",  # DashScope
        "flagged as potentially violating",  # OpenAI
        "content exists risk",  # DeepSeek
    ],
    Meaning.THROTTLED: ["#token-limit"],  # DashScope
    Meaning.NO_CREDIT: [
        "insufficient_quota|billing_hard_limit",  # OpenAI
        "credit balance is too low",  # Anthropic
        "insufficient (account )?(credits|balance)",  # OpenRouter, DeepSeek
        "arrearage",  # DashScope
    ],
    Meaning.EXCEEDS_RATE_LIMIT: ["request too large for"],  # OpenAI, Groq
    Meaning.NO_SUCH_MODEL: ["model_not_found"],
    Meaning.BAD_REPLY: ["json_validate_failed|tool_use_failed"],  # Groq
    Meaning.BAD_TOOL_CALL: ["tool_use_failed"],
    Meaning.THIS_SCHEMA: [
        "invalid (json )?schema",  # OpenAI
        "schema conversion|parse grammar",  # llama.cpp
        "json schema contains|grammar error",  # vLLM
        "too many states for serving",  # Gemini
        "compiled grammar is too large",  # Claude
    ],
    Meaning.ANY_SCHEMA: [
        "response.format|json.(schema|object|mode)|structured.output|grammar|guided",
    ],
    Meaning.AN_OPTION: [
        "unsupported|not support|must be verified|unrecognized|unknown|not permitted",
        "is deprecated",  # Anthropic
        r"only \S+ is allowed",  # Moonshot
    ],
}
_PATTERNS = {meaning: re.compile("|".join(each), re.I) for meaning, each in _WORDINGS.items()}


def says(text: str, meaning: Meaning) -> bool:
    return bool(_PATTERNS[meaning].search(text))


def diagnose(status: int | None, text: str) -> tuple[Any, str] | None:
    """Return the error's class and its remedy, where the wording says more than the status."""
    if status != 429 and says(text, Meaning.OVERFLOW):
        return dspy.ContextWindowExceededError, "Use fewer demos or a shorter input."
    if status in (400, 403) and says(text, Meaning.FLAGGED):
        return FlaggedError, "Its content filter refuses this input."
    if status == 429 and says(text, Meaning.THROTTLED):
        return dspy.LMRateLimitError, ""
    if status == 402 or says(text, Meaning.NO_CREDIT):
        return dspy.LMBillingError, "Check the account's credit."
    if status in (413, 429) and says(text, Meaning.EXCEEDS_RATE_LIMIT):
        return dspy.ContextWindowExceededError, "No wait would help, so use a shorter prompt."
    return None
