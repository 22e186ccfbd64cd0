import json
import subprocess
import sys
from pathlib import Path

import dspy
import pydantic
import pytest
from dspy.predict.parameter import Parameter

import stratagem as sg
from stratagem.runtime.core.text import jsonable
from stratagem.testing import ScriptedModel
from support.agents import add, echo, fail
from support.field_types import LOOSE, STRICT, Cat, task_of
from support.tasks import SIGNATURE, ask, examples, learner


class Outline(Parameter):
    def __init__(self):
        self.reset()

    def reset(self):
        self.steps = []

    def dump_state(self, json_mode=True):
        return {"steps": self.steps}

    def load_state(self, state):
        self.steps = state["steps"]


class Pipeline(dspy.Module):
    def __init__(self, signature=SIGNATURE):
        self.stages = [sg.FewShot(signature), dspy.Predict("label -> reply")]
        self.outline = Outline()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "program.json"


def reloaded(program, file, **options):
    sg.save(program, file)
    return sg.load(file, **options)


def sent(program, reply=None, **inputs):
    out = ask(program, lm := ScriptedModel(reply and [reply]), **inputs)
    return repr(lm.calls[0].request), out


@pytest.mark.parametrize(("annotation", "value"), STRICT + LOOSE, ids=repr)
def test_any_type_loads_with_identical_requests_and_saves_alike(annotation, value, file):
    program = sg.FewShot(task_of(annotation), demos=[{"given": value, "wanted": value}])
    loaded, reply = reloaded(program, file), {"wanted": jsonable(value)}
    (request, out), (original, _) = (sent(each, reply, given=value) for each in (loaded, program))
    assert request == original
    assert jsonable(out.wanted) == reply["wanted"]
    first = file.read_bytes()
    sg.save(loaded, file)
    assert file.read_bytes() == first


def test_models_come_back_typed_and_checked_or_as_the_users_own(file):
    program, reply = sg.ZeroShot(task_of(Cat)), {"wanted": {"kind": "cat"}}
    cat = sent(reloaded(program, file), reply, given=Cat(kind="cat"))[1].wanted
    assert isinstance(cat, pydantic.BaseModel)
    assert (type(cat).__name__, cat.title, cat.colour.value, cat.toys) == ("Cat", "Tom", "红", [])
    with pytest.raises(pydantic.ValidationError):
        type(cat)(kind="cat", title="much too long")
    own = sg.load(file, into=sg.ZeroShot(task_of(Cat)))
    assert sent(own, reply, given=cat)[1].wanted == Cat(kind="cat")


def test_wording_options_budget_and_nearest_demos_are_kept(file):
    class Task(dspy.Signature):
        """分类。"""

        history: dspy.History | None = dspy.InputField(default=None)
        text: str = dspy.InputField(desc="a ticket")
        shop: str = dspy.InputField(default="main")
        label: str = dspy.OutputField(desc="its team")

    program = sg.FewShot(
        Task, role="A clerk.", demos=examples(9), nearest=2, budget=sg.Budget(calls=2)
    )
    program.predict.config["temperature"] = 0.3
    program.predict.signature = program.predict.signature.with_instructions("Tuned.")
    loaded = reloaded(program, file)
    assert sent(loaded, text="thing 4")[0] == sent(program, text="thing 4")[0]
    assert loaded.budget == sg.Budget(calls=2)
    assert "分类" in file.read_text("utf-8")


def test_dspy_types_stay_themselves(file):
    program = sg.ZeroShot("history: dspy.History, photos: list[dspy.Image] -> answer")
    fields = reloaded(program, file).signature.input_fields
    assert [field.annotation for field in fields.values()] == [dspy.History, list[dspy.Image]]


def test_the_report_is_kept_until_the_program_changes(file):
    with dspy.context(lm=ScriptedModel(learner)):
        program = sg.DemoSearch(sg.metrics.exact_match).compile(
            sg.FewShot(SIGNATURE), trainset=examples()
        )
    sg.save(reloaded(program, file), file)
    assert json.loads(file.read_text())["report"]["after"]["mean"] == 1
    program.predict.demos.pop()
    sg.save(program, file)
    assert "report" not in json.loads(file.read_text())


def test_no_key_or_address_is_written_and_models_are_given_by_role(file, server):
    program = sg.ZeroShot("question -> answer")
    program.predict.lm = dspy.LM("hosted_vllm/m", api_base=server.url, api_key="sk-secret")
    program.predict.config["api_key"] = "sk-secret"
    loaded = reloaded(program, file, models={"predict": ScriptedModel([{"answer": "mine"}])})
    assert "secret" not in file.read_text()
    assert "http" not in file.read_text()
    assert loaded(question="?").answer == "mine"
    with pytest.raises(sg.InputError, match="The roles are: predict"):
        sg.load(file, models={"critic": ScriptedModel()})


def test_an_embedder_must_be_given_again(file):
    program = sg.FewShot(SIGNATURE, demos=examples(3), nearest=1, embedder=print)
    assert reloaded(program, file, embedder=repr).predict.embedder is repr
    with pytest.raises(sg.InputError, match="embedder="):
        sg.load(file)


def test_a_frozen_pattern_inside_a_users_module_is_saved_whole(file):
    program = Pipeline()
    program.stages[0].predict.demos = examples(2)
    program.stages[0]._compiled = True
    program.outline.steps = ["think"]
    loaded = reloaded(program, file, into=(mine := Pipeline()))
    assert loaded is mine
    assert (loaded.stages[0].predict.demos, loaded.outline.steps) == (examples(2), ["think"])
    with pytest.raises(sg.InputError, match="into=module"):
        sg.load(file)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (Pipeline("body -> label"), "compiled for 'text -> label', not for 'body -> label'"),
        (Pipeline("text -> label: int"), "'label' was compiled as \"red\" .* not as integer"),
        (sg.FewShot(SIGNATURE), "its roles are"),
    ],
)
def test_a_file_for_other_fields_is_refused_and_changes_nothing(other, message, file):
    program = Pipeline()
    for role in program.predictors():
        role.demos = examples(1)
    with pytest.raises(sg.InputError, match=message):
        reloaded(program, file, into=other)
    assert not any(role.demos for role in other.predictors())


def test_tools_are_checked_and_keep_their_saved_order_and_words(file):
    program = sg.ReAct("question -> answer", tools=[add, sg.Tool(echo, side_effects=True)])
    loaded = reloaded(program, file, tools=[echo, sg.Tool(add, description="Reworded.")])
    assert sent(loaded)[0] == sent(program)[0]
    assert loaded.tools["echo"].side_effects
    for tools, message in (
        ([add], r"with the tools \['add', 'echo'\], not \['add'\]"),
        ([add, sg.Tool(fail, name="echo")], "'echo' took .*text.* now takes .*why"),
    ):
        with pytest.raises(sg.InputError, match=message):
            sg.load(file, tools=tools)
        with pytest.raises(sg.InputError, match=message):
            sg.load(file, into=sg.ReAct("question -> answer", tools=tools))


@pytest.mark.parametrize(
    ("saved", "given", "loaded"),
    [(saved, given, given) for saved in (None, False) for given in (None, False, True)]
    + [(True, given, True) for given in (None, False, True)],
)
def test_a_file_can_add_side_effects_but_never_makes_a_tool_read_only(saved, given, loaded, file):
    def look(text: str):
        return text

    program = sg.ReAct("question -> answer", tools=[sg.Tool(look, side_effects=saved)])
    again = reloaded(program, file, tools=[sg.Tool(look, side_effects=given)])
    tool, before = again.tools["look"], file.read_bytes()
    assert (tool.side_effects, tool.read_only) == (loaded is True, loaded is False)
    sg.save(again, file)
    assert (file.read_bytes() == before) == (tool.side_effects == bool(saved))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"max_steps": 9}, "max_steps=3"),
        ({"tools": [echo, add]}, "tools of self"),
        ({"tools": [add, sg.Tool(echo, description="Reworded.")]}, "tools of self"),
    ],
)
def test_a_module_with_other_options_is_refused_unless_that_is_allowed(changes, named, file):
    options = {"tools": [add, echo], "max_steps": 3}
    other = sg.ReAct("question -> answer", **options | changes)
    with pytest.raises(sg.InputError, match=named):
        reloaded(sg.ReAct("question -> answer", **options), file, into=other)
    assert sg.load(file, into=other, allow_changes=True) is other


@pytest.mark.parametrize("content", ["Notes.", "[1]", '{"format": 1, "roles": ["admin"]}', "\0"])
def test_only_a_saved_program_or_an_empty_file_is_overwritten(content, file):
    file.write_text(content)
    (link := file.with_name("link.json")).symlink_to(file)
    for path in (file, link, file.parent):
        with pytest.raises(sg.InputError, match=path.name):
            sg.save(sg.ZeroShot(SIGNATURE), path)
    assert file.read_text() == content
    file.write_text("")
    for kind in (sg.ZeroShot, sg.ChainOfThought):
        assert type(reloaded(kind(SIGNATURE), file)) is kind


def test_a_type_named_like_one_of_ours_loads_alike(file):
    answer = pydantic.create_model("Answer", text=(str, ...))
    program, given = sg.ReAct(task_of(answer), tools=[add]), answer(text="a")
    assert (
        sent(reloaded(program, file, tools=[add]), given=given)[0] == sent(program, given=given)[0]
    )


def test_a_pattern_around_a_pattern_loads_whole(file):
    inner = sg.ReWOO("question -> answer", tools=[add], max_steps=3)
    loaded = reloaded(sg.SelfConsistency(inner, samples=7), file, tools=[add])
    assert (type(loaded.module), loaded.samples) == (sg.ReWOO, 7)
    assert sent(loaded)[0] == sent(sg.SelfConsistency(inner))[0]


def test_a_save_that_fails_halfway_leaves_the_old_file(file, monkeypatch):
    def disk_full(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    sg.save(sg.FewShot(SIGNATURE), file)
    old = file.read_text()
    monkeypatch.setattr(Path, "write_bytes", disk_full)
    with pytest.raises(sg.InputError, match="No space"):
        sg.save(sg.ZeroShot(SIGNATURE), file)
    assert [(path.name, path.read_text()) for path in file.parent.iterdir()] == [(file.name, old)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "Upgrade Stratagem"),
        ('"format": 1', '"version": 1', "not a Stratagem artifact"),
        ('"roles": {', '"roles": {{', "not valid JSON"),
        ('"few-shot"', '"os.system"', "no pattern named 'os.system'"),
        ('"demos"', '"demoes"', "is damaged"),
        ('"label": "red"', '"lable": "red"', "unknown fields"),
        ('"demos"', '"options": {"api_base": "elsewhere"}, "demos"', "is damaged"),
        ('"demos"', '"options": {"temperature": "hot"}, "demos"', "is damaged"),
        ('"type": "string"', '"$ref": "#/$defs/Missing"', "is damaged"),
    ],
)
def test_a_damaged_file_is_refused(old, new, message, file):
    sg.save(sg.FewShot(SIGNATURE, demos=examples(1)), file)
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(sg.InputError, match=message):
        sg.load(file)


def test_loading_imports_nothing_that_only_compiling_needs(file):
    sg.save(sg.FewShot(SIGNATURE, demos=examples(3)), file)
    code = "import sys, stratagem; stratagem.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, file], text=True).split()
    assert not {"optuna", "typer", "rich", "scipy", "openai", "xllamacpp"} & set(modules)
