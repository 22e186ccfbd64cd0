"""What passes between the driver and a worker. Models stay behind, and so do their keys."""

import io
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import dspy
from typing_extensions import TypeAliasType

from stratagem.runtime.core.ledger import Limits

CAPABILITIES = (
    *("supports_function_calling", "supports_reasoning", "supports_response_schema"),
    *("supported_params", "supported_tool_result_media"),
)


@dataclass(frozen=True)
class ModelFacts:
    """All that a worker knows of one of the driver's models."""

    number: int
    name: str
    options: Mapping[str, Any]
    capabilities: Mapping[str, Any]
    attributes: Mapping[str, Any]
    is_stock: bool


@dataclass(frozen=True)
class Task:
    """One run. `settings` are DSPy's, and `context` holds the caller's part of ours."""

    number: int
    inbox: str
    work: Any
    arguments: tuple[Any, ...]
    settings: Mapping[str, Any]
    context: Mapping[str, Any]


@dataclass(frozen=True)
class Call:
    """A worker asks for a call of a model, within the limits of its run."""

    model: int
    prompt: Any
    options: dict[str, Any]
    limits: Limits


@dataclass(frozen=True)
class Build:
    """A worker asks for the request for a prompt, which a stock model fits to its provider."""

    model: int
    prompt: Any
    options: dict[str, Any] | None


@dataclass(frozen=True)
class Complete:
    """The driver has admitted a request to an embedded model, and the worker is to make it."""

    opened_with: Mapping[str, Any]
    request: Any


@dataclass(frozen=True)
class Completed:
    """The response to that, or the error."""

    outcome: Any


def pack(value: Any, facts_of: Callable[[dspy.BaseLM], ModelFacts]) -> bytes:
    """Wherever a model stands in the value, only the facts about it are written."""

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> ModelFacts | None:
            return facts_of(item) if issubclass(type(item), dspy.BaseLM) else None

        def reducer_override(self, item: Any) -> Any:
            if type(item) is TypeAliasType:  # Ours are made at run time, and can't be imported.
                return TypeAliasType, (item.__name__, item.__value__)
            if isinstance(item, type) and "__rebuilt_by__" in vars(item):
                return vars(item)["__rebuilt_by__"]
            if isinstance(item, Exception) and type(item).__reduce__ is Exception.__reduce__:
                return _error, (type(item), item.args), vars(item)
            return super().reducer_override(item)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _error(kind: type[Exception], args: tuple[Any, ...]) -> Exception:
    """Without its `__init__`, which may take other arguments than it passed on."""
    error = kind.__new__(kind)
    error.args = args
    return error


def unpack(content: bytes, model_for: Callable[[ModelFacts], dspy.BaseLM]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, facts: ModelFacts) -> dspy.BaseLM:
            return model_for(facts)

    return Unpickler(io.BytesIO(content)).load()
