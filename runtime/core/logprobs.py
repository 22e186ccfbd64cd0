"""What servers allow of log probabilities."""

import re

MOST_ALTERNATIVES = 20
FALLBACK_TOP_LOGPROBS = 5  # The limit of Azure and DashScope.


def is_about_logprobs(message: str) -> bool:
    return bool(re.search(r"log.?prob", message, re.IGNORECASE))


def after_refusal(message: str, asked: int) -> int:
    """Return the `top_logprobs` to request after `asked` was rejected. 0 means no logprobs."""
    is_about_the_count = re.search(
        r"top.logprobs|greater than|less than|range", message, re.IGNORECASE
    )
    return FALLBACK_TOP_LOGPROBS if is_about_the_count and asked > FALLBACK_TOP_LOGPROBS else 0
