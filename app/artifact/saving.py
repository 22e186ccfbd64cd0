"""Writing a program to a file."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import dspy

from stratagem.artifact.format import Artifact, GenerationOptions, PatternSpec, RoleSpec
from stratagem.artifact.parts import patterns_of, state_of
from stratagem.artifact.signatures import code_in, to_spec
from stratagem.artifact.tools import tool_specs
from stratagem.modules.classifier import Classifier
from stratagem.optimizers.scoring.report import report_of
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.files import replacing
from stratagem.runtime.common.limits import DEEPEST_ARTIFACT, LARGEST_ARTIFACT, is_deeper
from stratagem.runtime.common.media import as_data, holds_media
from stratagem.runtime.common.parts import parts_of, roles_of
from stratagem.runtime.common.text import is_data, jsonable
from stratagem.runtime.common.values import as_read
from stratagem.runtime.models.embedded.embedder import listed_name
from stratagem.runtime.run.role import Role

logger = logging.getLogger(__name__)


def save(program: dspy.Module, path: str | os.PathLike[str]) -> None:
    """Write a pattern, or any DSPy module, as JSON. If that fails, an existing file stays whole.

    The file holds signatures, settings, demos, and the report of the search that compiled the
    program. It holds no model, key, tool or evaluator.
    """
    if not isinstance(program, dspy.Module):
        raise InputError(f"save takes a program and then a path, not {program!r} first.")
    classifiers = parts_of(program, Classifier).values()
    for classifier in classifiers:
        classifier.fit()
    embedding = [classifier.predict for classifier in classifiers]
    try:
        artifact = Artifact(
            format=1,
            patterns={name: _pattern(part) for name, part in patterns_of(program).items()},
            roles={
                name: _role(name, role, always_embeds=role in embedding)
                for name, role in roles_of(program).items()
            },
            state={name: jsonable(part.dump_state()) for name, part in state_of(program).items()},
            left_out=_code_in(program),
            report=report_of(program),
        )
        data = artifact.model_dump(mode="json", exclude_defaults=True)
        content = (json.dumps(data, indent=2, ensure_ascii=False) + "\n").encode()
        if len(content) > LARGEST_ARTIFACT or is_deeper(data, DEEPEST_ARTIFACT):
            raise InputError("The program is too large or too deep to load again. Drop some demos.")
        with replacing(Path(path)) as scratch:
            scratch.write_bytes(content)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"The program holds a value that can't be saved: {error}") from None
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror}. Choose another path.") from None
    if artifact.left_out:
        logger.warning(
            "A file can't hold %s. To keep them, load it into= a program with your signature.",
            ", ".join(artifact.left_out),
        )
    if own := [f"{k} ({role.own_model})" for k, role in artifact.roles.items() if role.own_model]:
        logger.warning("The models of %s are not saved. Pass them as models=.", ", ".join(own))


def _code_in(program: dspy.Module) -> list[str]:
    """A `Role` has the types of its pattern's task, and those that the pattern's code gives it."""
    parts = [*patterns_of(program).values(), *roles_of(program).values()]
    signatures = {part.signature: None for part in parts if not isinstance(part, Role)}
    return list({code: None for signature in signatures for code in code_in(signature)})


def _pattern(pattern: Pattern) -> PatternSpec:
    settings = {k: v for k, v in pattern.settings().items() if k not in pattern.module_options}
    needs = [name for name, value in settings.items() if not is_data(value)]
    if pattern.pattern_name is None:  # Its user makes it again, with whatever options it takes.
        needs = []
    elif not all(map(str.isidentifier, needs)):
        raise InputError(
            f"Can't save {type(pattern).__name__}'s positional options. Pass them by keyword, "
            "or override its settings() method."
        )
    return PatternSpec(
        name=pattern.pattern_name,
        signature=to_spec(pattern.signature, with_notes=pattern.pattern_name is not None),
        settings={name: value for name, value in settings.items() if is_data(value)},
        needs=needs,
        budget=pattern.budget,
        tools=tool_specs(pattern),
        wraps=isinstance(getattr(pattern, "module", None), dspy.Module),
    )


def _role(name: str, role: dspy.Predict, *, always_embeds: bool) -> RoleSpec:
    options: Any = {
        k: jsonable(v) for k, v in role.config.items() if k in GenerationOptions.__annotations__
    }
    if left_out := sorted(role.config.keys() - options.keys()):
        logger.warning("%s's options %s are not saved. Set them on the model.", name, left_out)
    embeds = always_embeds or getattr(role, "nearest", None)
    embedder = getattr(role, "embedder", None) if embeds else None
    return RoleSpec(
        signature=to_spec(role.signature, with_notes=not isinstance(role, Role)),
        options=options,
        nearest=getattr(role, "nearest", None),
        needs_embedder=embedder is not None,
        embedder=listed_name(embedder),
        own_model=role.lm.model if role.lm and role.lm is not dspy.settings.lm else None,
        demos=[_demo(role.signature, demo) for demo in role.demos],
    )


def _demo(signature: Any, demo: Any) -> dict[str, Any]:
    """As the prompt shows it: an output in the form that a reply must have."""
    return {
        name: as_read(demo[name])
        if name in signature.output_fields and not holds_media(demo[name])
        else as_data(demo[name])
        for name in signature.fields
        if name in demo
    }
