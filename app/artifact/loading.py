"""Making a program from a file."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import dspy

from stratagem.artifact.building import build, searched_options, searched_patterns, set_options
from stratagem.artifact.contents import (
    constructor_options,
    module_spec,
    patterns_of,
    plain_modules,
    state_of,
)
from stratagem.artifact.format import Artifact, RoleSpec, damaged, read_artifact
from stratagem.artifact.losses import (
    changed_adapter,
    changed_modules,
    changed_options,
    code_in_program,
    lost_code,
    lost_models,
    refuse,
)
from stratagem.artifact.migrate import fill_in, saved_parts
from stratagem.artifact.signatures import difference, from_spec, with_wording
from stratagem.artifact.tools import tool_difference, tools_of
from stratagem.optimizers.report import attach
from stratagem.runtime.authoring.compiled_for import CompiledFor
from stratagem.runtime.core.errors import InputError, StratagemError
from stratagem.runtime.core.media import from_data
from stratagem.runtime.core.parts import ROOT, replace_parts, roles_of
from stratagem.runtime.core.task import MODEL_LABELLED, SOURCE, validator
from stratagem.runtime.local.embedder import LISTED_EMBEDDERS, LocalEmbedder
from stratagem.runtime.retrieval.vectors import Embedder
from stratagem.runtime.run.role import Role
from stratagem.runtime.tools.toolbox import Toolbox
from stratagem.signatures.turns import Turn


def load(
    path: str | os.PathLike[str],
    *,
    tools: Iterable[Any] = (),
    models: Mapping[str, dspy.BaseLM] | None = None,
    embedder: Embedder | None = None,
    into: dspy.Module | type[dspy.Signature] | None = None,
    evaluator: Callable[..., Any] | None = None,
    allow_changes: bool = False,
    **hooks: Any,
) -> Any:
    """Return the program that `save` wrote. It behaves as the saved one did, or is refused.

    Args:
        tools: The tools that the program was compiled with, in any order. In place of a pattern
            that was a tool, its own tools may be given.
        models: A model for some roles or parts, by path. Needed for each role that had its
            own. The others use the configured one.
        embedder: Needed if the program has one, unless that is one of the two MiniLM models.
        into: A module of your own to load into, which is then returned. It is changed only if
            the whole file fits it. Or your signature class, to give a saved pattern your own
            types. One of the two is needed if those types have validators.
        evaluator: Needed if the program had one.
        allow_changes: Whether to load it even without its validators or its roles' models,
            under another adapter, or into a module with other options.
        **hooks: Any other options of its patterns that weren't data, such as `reset`.
    """
    file = Path(path)
    artifact = read_artifact(file)
    if not isinstance(into, dspy.Module | dspy.SignatureMeta | None):
        raise InputError(f"into must be a dspy.Module instance or a signature class, not {into!r}.")
    try:
        hooks = {k: v for k, v in {**hooks, "evaluator": evaluator}.items() if v is not None}
        if isinstance(into, dspy.Module) and (paths := searched_patterns(artifact, into)):
            new = {path: build(file, artifact, Toolbox(tools), hooks, None, path) for path in paths}
            replace_parts(trial := into.deepcopy(), copy.deepcopy(new))
            load(file, into=trial, models=models, embedder=embedder, allow_changes=allow_changes)
            replace_parts(into, new)
        if isinstance(into, dspy.Module) and (searched := searched_options(artifact, into)):
            # Options can change the roles, so a copy shows first that the whole file then fits.
            set_options(trial := into.deepcopy(), searched)
            if not searched_options(artifact, trial):
                load(
                    file, into=trial, models=models, embedder=embedder, allow_changes=allow_changes
                )
                set_options(into, searched)
        is_built = not isinstance(into, dspy.Module)
        program: Any = build(file, artifact, Toolbox(tools), hooks, into) if is_built else into
        if problem := _misfit(artifact, program):
            raise InputError(
                f"{file} doesn't fit this program: {problem}. "
                "Load it into the program that it was saved from, or compile again."
            )
        roles = saved_parts(artifact, roles_of(program))
        own_models = _models_by_role(program, roles, models) if models else {}
        patterns = saved_parts(artifact, patterns_of(program))
        if not allow_changes:
            code = code_in_program(program) if into is not None and artifact.left_out else []
            losses = [*lost_code(artifact, code), *lost_models(artifact, roles, own_models)]
            losses += changed_adapter(artifact, program)
            if not is_built:
                losses += [
                    *changed_options(artifact, program),
                    *changed_modules(artifact, program),
                ]
            refuse(file, losses)
        embedders = {
            name: embedder or roles[name].embedder or _listed_embedder(name, spec)
            for name, spec in artifact.roles.items()
            if spec.needs_embedder
        }
        fill_in(artifact, program)
        declared = artifact.modules[ROOT].signature if ROOT in artifact.modules else None
        task = from_spec(declared) if declared and not hasattr(program, "signature") else None
        changes = {name: _changes(roles[name], spec) for name, spec in artifact.roles.items()}
        for name, part in saved_parts(artifact, state_of(program)).items():
            copy.deepcopy(part).load_state(copy.deepcopy(artifact.state[name]))
    except StratagemError:
        raise
    except Exception as error:  # Anything can stand where a schema or a setting should.
        raise damaged(file, f"{type(error).__name__}: {str(error)[:200]}") from error

    for name, role in roles.items():
        vars(role).update(changes[name])
        role.lm = own_models.get(name, role.lm)
        if isinstance(role, Role):
            role.embedder, role.reply_form = embedders.get(name), artifact.roles[name].reply_form
    for name, part in saved_parts(artifact, state_of(program)).items():
        part.load_state(artifact.state[name])
    for name, pattern in patterns.items():
        pattern.budget = pattern.budget or artifact.patterns[name].budget
    if task:
        program.signature = task
    _restore_settings(artifact, program)
    _remember(artifact, roles, patterns)
    if into is None and artifact.left_out:
        program._left_out = artifact.left_out
    if artifact.report:
        attach(program, artifact.report)
        compiled_for = CompiledFor(artifact.report.models)
        for role in roles.values():
            role._compiled_for = compiled_for
            compiled_for.check(role)
    return program


def _restore_settings(artifact: Artifact, program: dspy.Module) -> None:
    """Set the plain modules' numbers and flags, except those that their constructors take."""
    for path, module in plain_modules(program).items():
        saved = artifact.modules[path].settings if path in artifact.modules else {}
        for name in saved.keys() & module_spec(module).settings.keys() - constructor_options(
            module
        ):
            setattr(module, name, saved[name])


def _remember(artifact: Artifact, roles: dict[str, Any], patterns: dict[str, Any]) -> None:
    """Keep what the file says and the program can't show, so that `save` writes it again."""
    for path, role in roles.items():
        spec = artifact.roles[path]
        if spec.own_model or spec.unsaved_options:
            role._lost_model = spec.own_model, spec.unsaved_options
    for path, pattern in patterns.items():
        if tools := artifact.patterns[path].tools:
            pattern._saved_read_only = {tool.name: tool.read_only for tool in tools}


def _listed_embedder(path: str, spec: RoleSpec) -> Embedder:
    """Open the saved embedder if it is a listed one. A file can't make us fetch any other."""
    if spec.embedder not in LISTED_EMBEDDERS:
        raise InputError(
            f"{path} finds its demos with an embedder. "
            "Pass it as embedder=, or in the CLI with --embedder."
        )
    return LocalEmbedder(spec.embedder)


def _misfit(artifact: Artifact, program: dspy.Module) -> str | None:
    patterns, roles = (
        saved_parts(artifact, patterns_of(program)),
        saved_parts(artifact, roles_of(program)),
    )
    for kind, saved, here in (
        ("roles", artifact.roles, roles),
        ("patterns", artifact.patterns, patterns),
        ("tuned parts", artifact.state, saved_parts(artifact, state_of(program))),
    ):
        if saved.keys() != here.keys():
            return f"its {kind} are {sorted(saved)}, not {sorted(here)}"
    for name, pattern in patterns.items():
        spec = artifact.patterns[name]
        if spec.name != pattern.pattern_name:
            return f"{name} was the pattern {spec.name!r}, not {pattern.pattern_name!r}"
        if problem := tool_difference(spec.tools, tools_of(pattern)):
            return problem
        for tool in spec.tools:
            if tool.side_effects and not tools_of(pattern)[tool.name].side_effects:
                return f"the tool {tool.name!r} had side effects, and is no longer marked so"
            if tool.approval and not tools_of(pattern)[tool.name].approval:
                return f"the tool {tool.name!r} needed approval, and is no longer marked so"
    for name, role in roles.items():
        if found := difference(artifact.roles[name].signature, role.signature):
            return f"in {name}, {found}"
        if artifact.roles[name].nearest and not isinstance(role, Role):
            return f"{name} shows its nearest demos, which only a Role can"
        if (form := artifact.roles[name].reply_form) not in getattr(role, "reply_forms", ["json"]):
            return f"{name} has the reply form {form!r}, which this role does not support"
    return None


def _models_by_role(
    program: dspy.Module, roles: dict[str, Any], models: Mapping[str, Any]
) -> dict[str, dspy.BaseLM]:
    """A path may also be spelled as by `named_predictors`, which quotes a dict's keys."""
    found: dict[str, dspy.BaseLM] = {}
    names, paths = {id(role): name for name, role in roles.items()}, [*roles.items()]
    paths += [(path, role) for path, role in program.named_predictors() if id(role) in names]
    for path, lm in sorted(models.items()):  # So a part comes before the roles within it.
        if not (within := [names[id(r)] for own, r in paths if f"{own}.".startswith(f"{path}.")]):
            raise InputError(f"There is no role {path!r}. The roles are: {', '.join(roles)}.")
        if not isinstance(lm, dspy.BaseLM):
            raise InputError(f"The model for {path!r} must be a dspy.LM, as connect returns.")
        found |= dict.fromkeys(within, lm)
    return found


def _changes(role: dspy.Predict, spec: RoleSpec) -> dict[str, Any]:
    """Return the role's attributes as the file has them."""
    inputs, fields = role.signature.input_fields, role.signature.fields
    for number, demo in enumerate(spec.demos, 1):
        if not demo.keys() <= fields.keys():
            raise ValueError(f"demo {number} has the unknown fields {demo.keys() - fields.keys()}")
        for name in demo:
            if fields[name].annotation in (list[Turn], dspy.History) and demo[name] is not None:
                validator(fields[name]).validate_python(demo[name])  # The adapter looks inside.
    changes: dict[str, Any] = {
        "signature": with_wording(role.signature, spec.signature),
        "demos": [
            dspy.Example({name: from_data(value) for name, value in demo.items()}).with_inputs(
                *inputs
            )
            for demo in spec.demos
        ],
        "config": {**role.config, **spec.options},
    }
    model_labelled = set(spec.model_labelled)
    for at, demo in enumerate(changes["demos"]):
        if at in model_labelled:
            demo[MODEL_LABELLED] = True
        if at in spec.sources:
            demo[SOURCE] = spec.sources[at]
    selection = {name: getattr(spec, name) for name in ("nearest", "covering", "shortlist")}
    return changes | (selection if isinstance(role, Role) else {})
