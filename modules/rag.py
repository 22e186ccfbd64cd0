"""Retrieval-augmented generation (Lewis et al., arXiv 2005.11401)."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import dspy
import pydantic

from stratagem.authoring import (
    Budget,
    Documents,
    InputError,
    Pattern,
    Retrieval,
    Retriever,
    Role,
    Run,
    SignatureLike,
    Task,
    Tuned,
    readable,
    words,
)
from stratagem.signatures.rag import Read

_SENTENCE_END = re.compile(r"(?<=[。！？\n])|(?<=[.!?] )")
_SETTINGS = ("k", "hops", "mix", "window")
_MIN_CONFIDENCE = 0.1  # A lower one counts as 0.
_LONG_ANSWER = 20  # Words.


class Calibration(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """Two logistic regressions, whose product is the confidence. Each intercept comes first.

    Attributes:
        retrieval: Weights for whether the documents answer the question. The defaults were chosen
            on training rows of SQuAD and CMRC.
        answer: Weights for whether the answer is then right. None until a compile has seen answers.
        min_answerable: Where the first probability is below this, the confidence is 0.
        threshold: An answer is marked unsure below this confidence, and always at 0.
        min_accuracy: What the threshold was asked to promise, if anything.
    """

    retrieval: tuple[float, float, float, float, float] = (-5.0, 6.0, 1.5, 3.0, 0.0)
    answer: tuple[float, float, float, float, float] | None = None
    min_answerable: float = 0.45
    threshold: float = 0.0
    min_accuracy: float | None = None

    def confidence(self, retrieval: Sequence[float], answer: Sequence[float] = ()) -> float:
        """Return the product for these features, or without `answer` the first probability."""
        is_right = _logistic(self.answer, answer) if self.answer and answer else 1
        return _logistic(self.retrieval, retrieval) * is_right if retrieval else 0.0


def _setting(name: str) -> Any:
    """Return a property that reads a retriever's tuned value. Assigning to it fixes the value."""

    def assign(rag: "RAG", value: Any) -> None:
        setattr(rag.retriever, name, getattr(Retriever(rag.documents, **{name: value}), name))

    return property(lambda rag: getattr(rag.retriever, name).value, assign)


class RAG(Pattern, name="rag"):
    """Retrieves passages for the inputs, and answers from them in one call.

    `run.sources` holds the passages, and `run.unsure` says whether to rely on the answer. A compile
    chooses each of `k`, `hops`, `mix` and `window` that isn't given.

    Args:
        documents: A `Documents`, what one is made from, or any retriever: a function or a DSPy
            retriever that takes the query, and `k` if it has that parameter.
        k: How many passages are shown. By default 3.
        hops: 1 or 2, as in `Documents.search`. By default 2.
        mix: The embedder's weight against BM25, as in `Documents.search`.
        window: The most characters shown for a passage. A longer one is cut to its best part,
            and a shorter one gets its neighbours. By default passages are shown as they are.
        query: The input to search for. By default, all of them.
    """

    search_settings = ()  # It needs documents, which a search over patterns doesn't have.
    k, hops, mix, window = map(_setting, _SETTINGS)

    def __init__(
        self,
        signature: SignatureLike,
        *,
        documents: Documents | str | Iterable[Any] | Callable[..., Any],
        k: int | None = None,
        hops: int | None = None,
        mix: float | None = None,
        window: int | None = None,
        query: str | None = None,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(signature, budget=budget)
        inputs = self.signature.input_fields
        if query is not None and query not in inputs:
            raise InputError(f"query must be one of the inputs {', '.join(inputs)}, not {query!r}.")
        self.query = query
        self.retriever = Retriever(documents, k=k, hops=hops, mix=mix, window=window)
        self.calibration = Tuned(Calibration, "The calibration")
        # The passages come first, so that the question stands next to its answer.
        self._field = Task(self.signature).unused_name("passages", inputs)
        task = self.signature.prepend(self._field, dspy.InputField(), list[str])
        self.read = Role(task, Read, answers=True)

    @property
    def documents(self) -> Any:
        """The `Documents` or the retriever. Another of the same kind may be assigned."""
        return self.retriever.index.given

    @documents.setter
    def documents(self, documents: Any) -> None:
        (index := Retriever(documents).index).load_state(self.retriever.index.dump_state())
        self.retriever.index = index

    def settings(self) -> dict[str, Any]:
        choices = {name: getattr(self.retriever, name).choices for name in _SETTINGS}
        fixed = {name: None if others else first for name, (first, *others) in choices.items()}
        return {"documents": NotImplemented, **fixed, "query": self.query}  # No path is saved.

    async def solve(self, run: Run) -> dspy.Prediction:
        found = await self.retriever.retrieve(run, self.searched(run.inputs))
        shown = run.fitted([self._without_markup(str(passage)) for passage in found.passages])
        reply = await run.ask(self.read, **{self._field: shown})
        calibration = self.calibration.value or Calibration()
        retrieval, answer = self.features(found, run.outputs(reply))
        confidence = calibration.confidence(retrieval, answer)
        is_answerable = calibration.confidence(retrieval) >= calibration.min_answerable
        if is_answerable and confidence >= _MIN_CONFIDENCE:
            run.set_confidence(confidence, unsure=confidence < calibration.threshold)
        else:  # As for a classifier's novel input, no threshold or certificate covers it.
            run.set_confidence(0.0, unsure=True)
        return reply

    def searched(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the inputs that make the query, and any conversation."""
        return {
            name: inputs.get(name)
            for name in self.signature.input_fields
            if self.query in (None, name) or isinstance(inputs.get(name), dspy.History)
        }

    def features(
        self, found: Retrieval, outputs: Mapping[str, Any] | None = None
    ) -> tuple[list[float], list[float]]:
        """Return the features of the retrieval and of the answer. None costs a call.

        There are none if nothing was found, or if the model left every output empty.
        """
        given = [readable(value) for value in (outputs or {}).values() if value not in (None, "")]
        if not found.passages or (outputs and not given):
            return [], []
        coverage, texts = self.retriever.coverage(found.query), list(map(str, found.passages))
        sentences = {part: coverage(part) for text in texts for part in _SENTENCE_END.split(text)}
        score = found.passages[0].score
        retrieval = [
            max(map(coverage, texts)),
            coverage("\n".join(texts)),
            max(sentences.values()),
            score / (1 + abs(score)) if math.isfinite(score) else 0,
        ]
        if not (answer := set(words(" ".join(given)))):
            return retrieval, [0.0] * 4 if outputs else []

        def share_in(text: str) -> float:
            return len(answer.intersection(words(text))) / len(answer)

        return retrieval, [
            max(map(share_in, texts)),
            max(share_in(part) * covered for part, covered in sentences.items()),
            share_in(found.query),
            min(len(answer) / _LONG_ANSWER, 1),
        ]

    def _without_markup(self, text: str) -> str:
        """Break what a chat template or one of DSPy's adapters would take for its own markup."""
        names = "|".join(map(re.escape, self.read.signature.fields))
        return re.sub(rf"<(?=[|｜]|/?(?:{names})\s*>)|\[(?=\[ ## )", r"\g<0> ", text)


def _logistic(weights: Sequence[float], features: Sequence[float]) -> float:
    logit = sum(weight * value for weight, value in zip(weights, [1, *features], strict=True))
    return (1 + math.tanh(logit / 2)) / 2
