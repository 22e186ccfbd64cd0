"""What servers allow of log probabilities."""

import re

MOST_ALTERNATIVES = 20
_FEWER_ALTERNATIVES = 5  # The limit of Azure and DashScope.


def is_about_logprobs(said: str) -> bool:
    return bool(re.search(r"log.?prob", said, re.IGNORECASE))


def after_refusal(said: str, asked: int) -> int:
    """How many alternatives to ask for at each token, now that so many were refused. 0 is none."""
    is_about_the_count = re.search(
        r"top.logprobs|greater than|less than|range", said, re.IGNORECASE
    )
    return _FEWER_ALTERNATIVES if is_about_the_count and asked > _FEWER_ALTERNATIVES else 0
