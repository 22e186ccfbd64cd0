"""The messages between the driver and a worker. They contain no models or API keys."""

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
class ModelInfo:
    """A worker's description of one of the driver's models."""

    number: int
    name: str
    options: Mapping[str, Any]
    capabilities: Mapping[str, Any]
    attributes: Mapping[str, Any]
    is_stock: bool


@dataclass(frozen=True)
class Task:
    """One run. `settings` are DSPy's, and `context` has the caller's `Context` fields."""

    number: int
    inbox: str
    work: Any
    arguments: tuple[Any, ...]
    settings: Mapping[str, Any]
    context: Mapping[str, Any]


@dataclass(frozen=True)
class Call:
    """A worker's request for a model call, within the limits of its run."""

    model: int
    prompt: Any
    options: dict[str, Any]
    limits: Limits


@dataclass(frozen=True)
class Build:
    """A worker's request to build the provider-specific request for a prompt."""

    model: int
    prompt: Any
    options: dict[str, Any] | None


@dataclass(frozen=True)
class Complete:
    """The driver's instruction to run an admitted request on the worker's embedded model."""

    opened_with: Mapping[str, Any]
    request: Any


@dataclass(frozen=True)
class Completed:
    """The worker's response to `Complete`, or its error."""

    outcome: Any


def pack(value: Any, info_of: Callable[[dspy.BaseLM], ModelInfo]) -> bytes:
    """Pickle a value, with each model in it replaced by its `ModelInfo`."""

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> ModelInfo | None:
            return info_of(item) if issubclass(type(item), dspy.BaseLM) else None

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
    """Rebuild an exception without calling `__init__`, whose parameters may differ from `args`."""
    error = kind.__new__(kind)
    error.args = args
    return error


def unpack(content: bytes, model_for: Callable[[ModelInfo], dspy.BaseLM]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, info: ModelInfo) -> dspy.BaseLM:
            return model_for(info)

    return Unpickler(io.BytesIO(content)).load()
