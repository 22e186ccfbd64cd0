"""True log probabilities for every token of a reply from llama.cpp's server.

The server reports 0 for the tokens of a step in which it checked guesses, and no request can turn
guessing off. It also leaves out each token that ends inside a UTF-8 character. Those tokens are
scored again, each by a request for one token. The text before it is in the server's prefix cache,
so such a request costs one step of the model.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from stratagem.runtime.lm.chat.wire import BadReplyError

Json = dict[str, Any]
Post = Callable[[str, Json], Awaitable[Json]]

MIN_ALTERNATIVES = 20
_WIDENING = 16
_FORCING_BIAS = 1000.0


async def complete_with_logprobs(post: Post, body: Json) -> Json:
    """Return the chat completion for `body`. `post` sends JSON to a path of the server."""
    wanted = body.get("top_logprobs", 0)
    count = max(wanted, MIN_ALTERNATIVES)
    options = {"top_logprobs": count, "verbose": True, "return_tokens": True}
    reply = await post("/v1/chat/completions", body | options)
    tokens = reply.pop("__verbose")["tokens"]
    choice = reply["choices"][0]
    reported = deque((choice.get("logprobs") or {}).get("content", []))
    prompt = await _prompt_tokens(post, body)

    entries = []
    inside_character = False
    for position, token in enumerate(tokens):
        before = prompt + tokens[:position]
        if not reported or reported[0]["id"] != token:
            entry = await _score_partial(post, before, token, count)
            inside_character = True
        else:
            entry = reported.popleft()
            # The token that ends a character is reported with the bytes of the whole character.
            if inside_character or not entry["top_logprobs"]:
                entry = await _force(post, before, token, count)
            inside_character = False
        entries.append(entry | {"top_logprobs": entry["top_logprobs"][:wanted]})
    choice["logprobs"] = {"content": entries}
    return reply


async def _prompt_tokens(post: Post, body: Json) -> list[int]:
    text = (await post("/apply-template", body))["prompt"]
    return list((await post("/tokenize", {"content": text, "add_special": True}))["tokens"])


async def _score_partial(post: Post, before: list[int], token: int, count: int) -> Json:
    """Have the server write a letter, and look for `token` among ever more alternatives."""
    while True:
        alternatives = (await _force(post, before, "a", count))["top_logprobs"]
        for alternative in alternatives:
            if alternative["id"] == token:
                return {**alternative, "top_logprobs": alternatives}
        if len(alternatives) < count:
            raise BadReplyError(f"it gives no probability for the token {token}")
        count *= _WIDENING


async def _force(post: Post, before: list[int], token: int | str, count: int) -> Json:
    """Have the server write `token`, and return its entry. The bias doesn't show in that."""
    request = {
        "prompt": before,
        "n_predict": 1,
        "n_probs": count,
        "temperature": 0,
        "logit_bias": [[token, _FORCING_BIAS]],
    }
    if not (entries := (await post("/completion", request)).get("completion_probabilities")):
        raise BadReplyError(f"it gives no probability for the token {token}")
    return dict(entries[0])
