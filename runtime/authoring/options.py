"""A pattern's options: remembering them for `save`, and changing one on a finished pattern."""

import copy
import functools
import inspect
import logging
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import dspy

from stratagem.runtime.core.text import is_data
from stratagem.runtime.lm.adapter.reply import fields_in_words

logger = logging.getLogger(__name__)

# What `load` is given, or restores by itself.
_NOT_SETTINGS = frozenset({"budget", "demos", "embedder", "signature", "tools"})


@dataclass(frozen=True)
class Construction:
    """The call that made a pattern.

    Attributes:
        made: What the constructor put in the attributes that are named like its options.
    """

    kind: Any
    args: tuple[Any, ...]
    options: Mapping[str, Any]
    made: Mapping[str, Any]

    @classmethod
    def of(cls, pattern: Any, args: tuple[Any, ...], options: Mapping[str, Any]) -> "Construction":
        kept = {name: value for name, value in options.items() if name != "demos"}
        kind: Any = type(pattern)
        names = _defaults(kind).keys() | kept.keys()
        made = {k: copy.deepcopy(v) for k, v in vars(pattern).items() if k in names and is_data(v)}
        return cls(kind, args, kept, made)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Construction":
        return self  # A copy of the pattern must not clone a model or a tool by way of this.

    def settings(self, pattern: Any) -> dict[str, Any]:
        """Each option's present value, or `NotImplemented` for one that isn't data."""
        given = {k: v if is_data(v) else NotImplemented for k, v in self.options.items()}
        if len(self.args) > 1:
            given["positional options"] = NotImplemented
        changed_in_place = {
            name: now
            for name, was in self.made.items()
            if isinstance(now := vars(pattern).get(name), list | dict) and now != was
        }
        settings = _defaults(self.kind) | given | changed_in_place
        return {name: value for name, value in settings.items() if name not in _NOT_SETTINGS}

    def is_change_of_option(self, pattern: Any, name: str, value: Any) -> bool:
        """Whether `pattern.name = value` means an option, and not an attribute of the same name."""
        if name in _NOT_SETTINGS or not is_data(value) or hasattr(self.kind, name):
            return False
        takes_any = inspect.getfullargspec(self.kind.__init__).varkw
        classes = self.kind.__mro__ if takes_any else [self.kind]
        options = {k: v for each in reversed(classes) for k, v in _defaults(each).items()}
        options |= self.options
        if name not in options:
            return False
        if name not in self.made:  # Such as `critic`, which is both an option and a role.
            return value is not None or name not in vars(pattern)
        option, attribute = options[name], self.made[name]
        is_derived = type(option) is type(attribute) and option != attribute
        return not is_derived and value != option

    def make(self, **changes: Any) -> Any:
        """A new pattern, with these options changed."""
        options = {k: v for k, v in self.options.items() if not isinstance(v, Iterator)}
        return self.kind(*self.args, **options | changes)


def change_option(pattern: Any, name: str, value: Any) -> None:
    """Give the pattern what its constructor does differently with this value, and nothing else.

    So the value is checked, the roles that it shapes follow it, and what was tuned is kept.
    """
    construction: Construction = pattern._construction
    after = construction.make(**{name: value})
    _take_differences(pattern, construction.make(), after)
    if is_data(made := vars(after).get(name, NotImplemented)) and made == value:
        vars(pattern)[name] = value  # The caller may go on using this very list.


def _take_differences(module: Any, before: Any, after: Any) -> None:
    for name, new in vars(after).items():
        old, present = vars(before).get(name), vars(module).get(name)
        if new is old:
            continue
        if isinstance(new, Construction):
            options = present.options | {k: v for k, v in new.options.items() if _is_new(k, old, v)}
            made = present.made | {k: v for k, v in new.made.items() if old.made.get(k) != v}
            vars(module)[name] = replace(present, options=options, made=made)
        elif isinstance(new, dspy.Module) and type(present) is type(old) is type(new):
            _take_differences(present, old, new)
        elif _outline(old) != _outline(new):
            is_a_roles = isinstance(module, dspy.Predict) and name == "signature"
            vars(module)[name] = _signature_for(module, old, new) if is_a_roles else new


def _is_new(name: str, old: Construction, value: Any) -> bool:
    return is_data(value) and old.options.get(name, NotImplemented) != value


def _signature_for(role: dspy.Predict, old: Any, new: Any) -> Any:
    """Tuned instructions and demos are kept, unless the option replaces what they were for."""
    if role.demos and old.fields.keys() != new.fields.keys():
        logger.warning("With this option a role has other fields, so its demos are dropped.")
        role.demos = []
    if old.instructions != new.instructions:
        return new
    return new.with_instructions(role.signature.instructions)


def _outline(value: Any) -> Any:
    """Enough of a value to tell whether an option has changed it."""
    if is_data(value):
        return value
    if isinstance(value, dspy.SignatureMeta):
        return value.dump_state(), fields_in_words(value)
    if isinstance(value, Sized):
        return len(value)
    return type(value), {k: v for k, v in getattr(value, "__dict__", {}).items() if is_data(v)}


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    parameters = inspect.signature(kind.__init__).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
