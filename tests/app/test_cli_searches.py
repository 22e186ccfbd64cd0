"""Signatures from files, other models, the bill, instructions, and `compare`."""

import contextlib
import json
import zlib
from pathlib import Path

import dspy
import pytest

import stratagem as sg
from stratagem.cli import main
from support.server import completion
from support.tasks import LABELS, SIGNATURE, copy_from_demos, examples

COMPILE = ["compile", "data.csv", "--signature", SIGNATURE, "-o", "a.json"]
FEW_SHOT = [*COMPILE, "--pattern", "few-shot"]


def texts(body):
    return [message["content"] for message in body["messages"][1:]]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, server):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{example.text},{example.label}\n" for example in examples(200))
    Path("data.csv").write_text("text,label\n" + rows)
    server.reply = lambda body: {"label": copy_from_demos(texts(body))}

    def run(command, *arguments, model=("--model", "m")):
        with pytest.raises(SystemExit) as ended:
            main([command, *model, "--base-url", server.url, *arguments])
        return ended.value.code, *capsys.readouterr()

    return run


def test_a_signature_from_a_file_is_scored_by_field(cli, server):
    Path("task.py").write_text(
        "import dspy, pydantic\n"
        "class Order(pydantic.BaseModel):\n    item: str\n    size: int | None = None\n"
        "class Read(dspy.Signature):\n"
        "    text: str = dspy.InputField()\n    order: Order = dspy.OutputField()\n"
    )
    rows = [{"text": f"{n} mugs", "order": {"item": "mug", "size": n}} for n in range(20)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    server.reply = [{"order": {"item": "mug", "size": None}}]
    compile_ = ["compile", "rows.jsonl", "--max-calls", "30", "-o", "a.json", "--signature"]
    status, out, err = cli(*compile_, "task.py:Read")
    assert (status, "Scoring by fields." in err, "order.size: 0.0%" in out) == (0, True, True)
    assert "fields: 66.7%" in cli("eval", "a.json", "rows.jsonl")[1]
    assert "is no dspy.Signature" in cli(*compile_, "task.py:Order")[2]


@pytest.mark.parametrize(
    ("outputs", "labels", "metric"),
    [
        ("a: int", {"a": 1}, "numeric"),
        ("a: Decimal", {"a": "1.0"}, "exact_match"),
        ("a: str", {"a": "Paris"}, "exact_match"),
        ("a: str", {"a": "It lies on the river Seine."}, "token_f1"),
        ("a: list[Literal['x', 'y']]", {"a": ["x"]}, "set_f1"),
        ("a: dict[str, int]", {"a": {"x": 1}}, "fields"),
        ("a: int, b: str", {"a": 1, "b": "它位于塞纳河的两岸"}, "fields(b=token_f1)"),
    ],
)
def test_the_metric_fits_the_outputs(cli, outputs, labels, metric):
    rows = (json.dumps({"text": f"row {n}"} | labels) for n in range(20))
    Path("rows.jsonl").write_text("\n".join(rows))
    flags = ["--signature", f"text -> {outputs}", "-o", "a.json", "--dry-run", "--json"]
    assert json.loads(cli("compile", "rows.jsonl", *flags)[1])["metric"] == metric


def test_a_dry_run_sends_and_writes_nothing(cli, server):
    status, out, _ = cli(*FEW_SHOT, "--dry-run", "--prices", "1,4", "--max-calls", "100")
    assert (status, server.bodies, Path("a.json").exists()) == (0, [], False)
    assert "Split:   90 for training, 60 for validation, 50 for testing" in out
    assert "Calls:   about 100, and at most 100" in out
    assert "Cost:    about $0.0" in out
    for more in ([], ["--pattern", "auto"], ["--tune", "both"]):
        assert "unknown. Give --prices" in cli(*COMPILE, "--dry-run", *more)[1]


def billing(server, *, reports_cost):
    """A server that is right by chance, so that a search never ends early. Gives its bill."""
    bill = []

    def reply(body):
        text = json.dumps(body["messages"])
        usage = {"prompt_tokens": len(text) // 4, "completion_tokens": 5 + len(bill) % 5}
        bill.append((usage["prompt_tokens"] + 4 * usage["completion_tokens"]) / 1e6)
        usage |= {"cost": bill[-1]} if reports_cost else {}
        return completion(json.dumps({"label": LABELS[zlib.crc32(text.encode()) % 3]}), usage=usage)

    server.reply = reply
    return bill


@pytest.mark.parametrize("cap", [0.012, 0.03])
@pytest.mark.parametrize(
    "flags", [["--prices", "1,4"], ["--prices", "1,4", "--max-tokens", "50"], []]
)
def test_the_cost_stays_under_its_cap(cli, server, cap, flags):
    bill = billing(server, reports_cost=not flags)
    status, out, _ = cli(*FEW_SHOT, "--max-cost", str(cap), *flags)
    assert status == 0
    assert cap / 3 < sum(bill) <= cap
    assert "A thousand inputs cost $0.0" in out


def test_requests_in_flight_cannot_pass_the_cap_when_they_grow(server):
    bill, rows = billing(server, reports_cost=False), examples(90)
    long = [row.copy(text=row.text * 500).with_inputs("text") for row in rows[32:]]
    search = sg.DemoSearch(sg.metrics.exact_match, budget=sg.Budget(cost=0.02), concurrency=32)
    lm = sg.connect("m", base_url=server.url, prices=(1, 4), max_tokens=10)
    with dspy.context(lm=lm), contextlib.suppress(sg.BudgetExceededError):
        search.compile(sg.FewShot(SIGNATURE), trainset=rows[:30], valset=rows[30:32], testset=long)
    assert 0.01 < sum(bill) <= 0.02


def test_a_cap_without_prices_is_refused(cli, server):
    status, _, err = cli(*FEW_SHOT, "--max-cost", "1")
    assert (status, "--max-cost needs --prices" in err, len(server.bodies)) == (2, True, 1)
    assert "as in 0.15,0.6" in cli(*FEW_SHOT, "--prices", "3")[2]


def test_any_model_of_dspys_with_its_options(cli, server, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", "none")
    sg.save(sg.ZeroShot(SIGNATURE), "a.json")
    flags = ["--temperature", "0.3", "--max-tokens", "77"]
    for model in (["--model", "m"], ["--lm", "groq/m"]):
        assert cli("run", "a.json", "text=Hi", *flags, model=model) == (0, "label: red\n", "")
        body = server.bodies[-1]
        limit = body.get("max_tokens") or body["max_completion_tokens"]
        assert (body["model"], body["temperature"], limit) == ("m", 0.3, 77)
    assert "either --model or --lm" in cli("run", "a.json", "text=Hi", "--lm", "openai/m")[2]


@pytest.mark.parametrize("flags", [["instructions"], ["both", "--pattern", "classifier"]])
def test_instructions_are_tuned_by_the_teacher(cli, server, flags):
    def reply(body):
        if body["model"] == "large":
            return {"missed_rule": "", "new_instruction": "Go by the kind."}
        has_rule = "Go by the kind." in body["messages"][0]["content"]
        return {"label": LABELS[int(texts(body)[-1][-1]) if has_rule else 0]}

    server.reply = reply
    status, out, _ = cli(*COMPILE, "--teacher", "large", "--tune", *flags)
    assert (status, "The instruction of predict" in out) == (0, True)
    assert "after   100.0%" in out


def test_compare_gives_the_paired_difference_the_costs_and_the_rows(cli):
    sg.save(sg.FewShot(SIGNATURE, demos=examples(3)), "good.json")
    sg.save(sg.ZeroShot(SIGNATURE), "bad.json")
    Path("few.csv").write_text("\n".join(Path("data.csv").read_text().splitlines()[:31]))
    status, out, _ = cli("compare", "good.json", "bad.json", "few.csv", "--prices", "1,4")
    assert status == 0
    assert "B - A  -66.7 points (95% interval" in out
    assert "1 calls and 15 tokens an input, $0.030 a thousand" in out
    assert "18 answers changed" in out
    gate = ["few.csv", "--fail-if-worse", "--json"]
    status, out, err = cli("compare", "good.json", "bad.json", *gate)
    assert (status, "bad.json is worse than good.json" in err) == (1, True)
    assert json.loads(out)["changed"][0]["b"] == {"score": 0, "outputs": {"label": "red"}}
    assert cli("compare", "bad.json", "good.json", *gate)[0] == 0
    assert cli("compare", "bad.json", "bad.json", *gate)[0] == 0
    assert cli("compare", "bad.json", "good.json", *gate, "--max-calls", "9")[0] == 1
