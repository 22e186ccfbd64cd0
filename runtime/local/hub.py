"""Names on the Hugging Face hub, and its failures in words that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

from stratagem.runtime.core.errors import InputError

REPOSITORY_PATTERN = r"\w[\w.-]*/\w[\w.-]*"


class NotOnHubError(InputError):
    """The hub lacks a repository or a file, or denies access to it."""


@contextmanager
def downloading(name: str, advice: str) -> Iterator[None]:
    """Turn a failure to fetch `name` into an `InputError`. `advice` says which names are good."""
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

    try:
        yield
    except InputError:
        raise
    except GatedRepoError:
        raise InputError(f"{name} is gated. Accept its terms and set HF_TOKEN.") from None
    except Exception as error:
        # The client raises an error of its own from some of the hub's refusals.
        answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
        if isinstance(answer, HfHubHTTPError) and answer.response.status_code in (401, 403, 404):
            raise NotOnHubError(f"The hub has no {name!r} for us. {advice}") from None
        raise InputError(
            f"Can't download {name} ({type(error).__name__}). Check the network and the "
            "free disk space, then run this again."
        ) from error
