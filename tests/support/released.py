"""What release 5df3df8 offered, and the searches that it was made to store.

Run as a script under that release, this wrote `tests/compatibility/api.json` and `stores/`. Those
files are never written again. A search's key holds the source of its metric and of the user's
modules, so don't edit `same_label` or `Router`.
"""

import dataclasses
import importlib
import inspect
import itertools
import json
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

import dspy
import pydantic
import typer

import stratagem as sg
from stratagem.cli.app import app
from stratagem.testing import ScriptedModel
from support.agents import act, add, call
from support.tasks import LABELS, SIGNATURE, examples, noisy

MODULES = ("", ".metrics", ".data", ".signatures", ".testing")
INTERRUPTED_AT = 45


def parameters_of(function):
    """Each parameter's name, kind and default. One that is required has no default."""
    return [
        {"name": each.name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": repr(each.default)})
        for each in inspect.signature(function).parameters.values()
    ]


def members_of(kind):
    """The public methods, properties and fields that Stratagem gives a class."""
    ours = [each for each in kind.__mro__ if each.__module__.startswith("stratagem")]
    names = {name for each in ours for name in vars(each) if not name.startswith(("_", "model_"))}
    if issubclass(kind, pydantic.BaseModel):
        names |= kind.model_fields.keys()
    elif dataclasses.is_dataclass(kind):
        names |= {each.name for each in dataclasses.fields(kind) if not each.name.startswith("_")}
    members = {name: getattr(kind, name, None) for name in sorted(names)}
    return {k: parameters_of(v) if inspect.isroutine(v) else None for k, v in members.items()}


def public_api():
    """The parameters of each public name and member, or None for one that isn't called."""
    found = {}
    for suffix in MODULES:
        module = (
            sg.metrics if suffix == ".metrics" else importlib.import_module(f"stratagem{suffix}")
        )
        for name in module.__all__:
            value, path = getattr(module, name), f"stratagem{suffix}.{name}"
            found[path] = parameters_of(value) if inspect.isfunction(value) else None
            if inspect.isclass(value):
                takes_fields = issubclass(value, pydantic.BaseModel)
                found[path] = parameters_of(value if takes_fields else value.__init__)
                found |= {f"{path}.{member}": v for member, v in members_of(value).items()}
    return found


def public_flags():
    """Whether each command's flags and arguments are required."""
    top = typer.main.get_command(app)
    return {
        f"{name} {flag}": parameter.required
        for name, command in {"stratagem": top, **top.commands}.items()
        for parameter in command.params
        for flag in parameter.opts
    }


def same_label(example, prediction):
    return sg.metrics.exact_match(example, prediction)


class Router(sg.Pattern):
    def __init__(self, signature, *, rounds=1):
        super().__init__(signature)
        self.rounds = rounds
        self.inner = sg.ChainOfThought(signature)

    async def solve(self, run):
        return await run.ask(self.inner)


def reply_to(request):
    if "label" in request.outputs:
        return noisy(request) if request.last[-1].isdigit() else request.valid_reply()
    if "action" not in request.outputs:
        return request.valid_reply()
    if not request.last.startswith("Result"):
        return act(call("add", a=int(request.last[-1]), b=0))
    return {"thought": "Done.", "action": {"label": LABELS[int(request.last[-1]) % 2]}}


def stored_searches(storage):
    """Each search by name, with its student."""
    exact, f1 = sg.metrics.exact_match, sg.metrics.token_f1
    options = {"budget": sg.Budget(calls=90), "storage": storage, "concurrency": 1}
    patterns = ["few-shot", "self-consistency"]
    return {
        "few-shot": (sg.DemoSearch(exact, **options), sg.FewShot(SIGNATURE)),
        "react": (sg.DemoSearch(f1, seed=1, **options), sg.ReAct(SIGNATURE, tools=[add])),
        "own pattern": (sg.DemoSearch(same_label, max_demos=4, **options), Router(SIGNATURE)),
        "structures": (sg.StructureSearch(exact, **options), sg.SelfDiscover(SIGNATURE)),
        "patterns": (sg.PatternSearch(exact, patterns=patterns, **options), SIGNATURE),
    }


def run_search(name, storage, script=reply_to):
    """The report, the winner's demos, and the number of requests that the model received."""
    search, student = stored_searches(storage)[name]
    lm = ScriptedModel(script)
    lm.server_id = name
    with dspy.context(lm=lm):
        program = search.compile(student, trainset=examples())
    demos = [role.dump_state()["demos"] for role in program.predictors() if role.demos]
    return {"report": search.report.model_dump(mode="json"), "demos": demos, "sent": len(lm.calls)}


def going_down():
    count = itertools.count()
    return lambda call: (
        reply_to(call) if next(count) < INTERRUPTED_AT else dspy.LMServerError("No.")
    )


def write(folder):
    (stores := folder / "stores").mkdir()
    expected = {"finished": {}, "interrupted": {}}
    for name in stored_searches(None):
        run_search(name, stores / "finished.db")
        with suppress(sg.ModelError):
            run_search(name, stores / "interrupted.db", going_down())
    for state, results in expected.items():
        with closing(sqlite3.connect(file := stores / f"{state}.db")) as database:
            database.execute("VACUUM")
        written = file.read_bytes()
        results |= {name: run_search(name, file) for name in stored_searches(None)}
        file.write_bytes(written)
    api = {"names": public_api(), "flags": public_flags()}
    for path, content in ((stores / "expected.json", expected), (folder / "api.json", api)):
        path.write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
