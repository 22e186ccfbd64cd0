"""A pattern's options: recording them for `save`, and changing one on a finished pattern.

Assigning to an option rebuilds the pattern with the new value, and keeps what was tuned.
"""

import copy
import functools
import inspect
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import dspy
from dspy.predict.parameter import Parameter

from stratagem.runtime.authoring.tuned import Tunable
from stratagem.runtime.core.parts import roles_of
from stratagem.runtime.core.text import is_data
from stratagem.runtime.lm.adapter.reply import fields_in_words

logger = logging.getLogger(__name__)

# What `load` is given, or restores by itself.
_NOT_SETTINGS = frozenset({"budget", "demos", "embedder", "signature", "tools"})
_KEPT_ON_REBUILD = frozenset({"_arguments", "_compiled", "budget", "callbacks", "history", "tools"})
_TUNED_IN_A_ROLE = frozenset(
    {"callbacks", "covering", "demos", "embedder", "history", "lm", "shortlist"}
)


@dataclass(frozen=True)
class Arguments:
    """The arguments that a pattern was constructed with.

    Attributes:
        initial: What the constructor put in the attributes that are named like its options.
        choices: For each option that was given as a `Tunable`, the values to search.
        assigned: The options that have been changed since, with their values.
        replaced: The names of the other attributes that have been assigned since.
    """

    kind: Any
    args: tuple[Any, ...]
    options: Mapping[str, Any]
    initial: Mapping[str, Any]
    choices: Mapping[str, Sequence[Any]]
    assigned: Mapping[str, Any] = field(default_factory=dict)
    replaced: frozenset[str] = frozenset()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Arguments":
        return self  # A copy of the pattern must not clone a model or a tool by way of this.

    def settings(self, pattern: Any) -> dict[str, Any]:
        """Return each option's present value, or `NotImplemented` for one that isn't data."""
        given = {k: v if is_data(v) else NotImplemented for k, v in self._present(pattern).items()}
        if len(self.args) > 1:
            given["positional options"] = NotImplemented
        unsaved = _NOT_SETTINGS.union(pattern.shared_state)
        return {k: v for k, v in (_defaults(self.kind) | given).items() if k not in unsaved}

    def is_option(self, name: str) -> bool:
        return name in _defaults(self.kind) or name in self.options

    def is_change_of_option(self, pattern: Any, name: str, value: Any) -> bool:
        """True if `pattern.name = value` means an option, and not an attribute of that name."""
        if name in _NOT_SETTINGS or name in pattern.shared_state or hasattr(self.kind, name):
            return False
        takes_any = inspect.getfullargspec(self.kind.__init__).varkw
        classes = self.kind.__mro__ if takes_any else [self.kind]
        options = {k: v for each in reversed(classes) for k, v in _defaults(each).items()}
        options |= {**self.options, **self.assigned}
        if name not in options or not is_data(value):
            return False
        if name not in self.initial:  # Such as `critic`, which is both an option and a role.
            return value is not None or name not in vars(pattern)
        option, attribute = options[name], self.initial[name]
        is_derived = type(option) is type(attribute) and option != attribute
        return not is_derived and value != option

    def _present(self, pattern: Any) -> dict[str, Any]:
        changed_in_place = {
            name: now
            for name, was in self.initial.items()
            if isinstance(now := vars(pattern).get(name), list | dict) and now != was
        }
        return {**self.options, **self.assigned, **changed_in_place}


class _RoleAsBuilt(NamedTuple):
    """What a constructor gave a role, before any tuning."""

    signature: Any
    config: dict[str, Any]
    nearest: int | None


def records_arguments(init: Callable[..., None]) -> Callable[..., None]:
    """Decorate a pattern's `__init__`, so that the outermost call is kept in `_arguments`."""

    @functools.wraps(init)
    def recording(pattern: Any, *args: Any, **options: Any) -> None:
        if type(pattern).__init__ is not recording:
            return init(pattern, *args, **options)
        if isinstance(options.get("tools"), Iterator):
            options["tools"] = list(options["tools"])  # It could be read only once.
        tunables = {name: value for name, value in options.items() if isinstance(value, Tunable)}
        options |= {name: tunable.value for name, tunable in tunables.items()}
        init(pattern, *args, **options)
        options.pop("demos", None)
        kind: Any = type(pattern)
        names = _defaults(kind).keys() | options.keys()
        attributes = {k: v for k, v in vars(pattern).items() if k in names and is_data(v)}
        choices = {name: tunable.choices for name, tunable in tunables.items()}
        arguments = Arguments(kind, args, options, copy.deepcopy(attributes), choices)
        vars(pattern)["_arguments"] = arguments
        for role in roles_of(pattern).values():
            built = _RoleAsBuilt(role.signature, dict(role.config), getattr(role, "nearest", None))
            vars(role).setdefault("_as_built", built)
        return None

    return recording


def set_option(pattern: Any, name: str, value: Any) -> None:
    """Rebuild the pattern in place with this value, which its constructor thereby checks."""
    old: Arguments = pattern._arguments
    options = {k: v for k, v in old._present(pattern).items() if not isinstance(v, Iterator)}
    rebuilt = old.kind(*old.args, **options | {name: value})
    given = {id(each) for each in (*old.args, *options.values()) if isinstance(each, dspy.Module)}
    _merge_attributes(pattern, rebuilt, given)
    choices = {k: own for k, own in old.choices.items() if k != name or value in own}
    assigned, initial = {**old.assigned, name: value}, rebuilt._arguments.initial
    vars(pattern)["_arguments"] = replace(old, assigned=assigned, initial=initial, choices=choices)
    if initial.get(name, NotImplemented) == value:
        vars(pattern)[name] = value  # The caller may continue to use this very list.


def _merged(present: Any, new: Any, given: set[int]) -> Any:
    """Return the new value, or the present part once it has been updated from the new one."""
    if type(present) is not type(new):
        return new
    if id(new) in given or present is new:
        return present
    if isinstance(new, dspy.Predict):
        _update_role(present, new)
    elif isinstance(new, dspy.Module):
        _update_inner_module(present, new, given)
    elif type(new) is dict:
        return {key: _merged(present.get(key), each, given) for key, each in new.items()}
    elif type(new) is list:
        pairs = zip(itertools.chain(present, itertools.repeat(None)), new, strict=False)
        return [_merged(*pair, given) for pair in pairs]
    elif not isinstance(new, Parameter):
        return new
    return present


def _merge_attributes(module: Any, rebuilt: Any, given: set[int]) -> None:
    arguments = vars(module).get("_arguments")
    kept = _KEPT_ON_REBUILD | (arguments.replaced if arguments else set())
    for name, new in vars(rebuilt).items():
        if name not in kept:
            vars(module)[name] = _merged(vars(module).get(name), new, given)


def _update_inner_module(module: Any, new: Any, given: set[int]) -> None:
    """An inner pattern keeps its assigned options, unless the outer one now passes others."""
    if old := vars(module).get("_arguments"):
        for name, value in old.assigned.items():
            if new._arguments.options.get(name) == old.options.get(name):
                setattr(new, name, value)
        vars(module)["_arguments"] = replace(new._arguments, replaced=old.replaced)
    _merge_attributes(module, new, given)


def _update_role(role: Any, new: Any) -> None:
    """Tuned instructions and demos are kept, unless the option replaces what they were for."""
    was, now, signature = vars(role).get("_as_built", new._as_built), new._as_built, role.signature
    reply_form = getattr(role, "reply_form", "json")
    if _prompt(was.signature) != _prompt(now.signature):
        if role.demos and was.signature.fields.keys() != now.signature.fields.keys():
            logger.warning("With this option a role has other fields, so its demos are dropped.")
            role.demos = []
        is_reworded = was.signature.instructions != now.signature.instructions
        signature = (
            now.signature
            if is_reworded
            else now.signature.with_instructions(signature.instructions)
        )
    unchanged = {name for name in ("config", "nearest") if getattr(was, name) == getattr(now, name)}
    vars(role).update({k: v for k, v in vars(new).items() if k not in _TUNED_IN_A_ROLE | unchanged})
    role.signature = signature
    if reply_form != "json" and reply_form in role.reply_forms:
        role.reply_form = reply_form


def _prompt(signature: Any) -> Any:
    return signature.dump_state(), fields_in_words(signature)


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    parameters = inspect.signature(kind.__init__).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
