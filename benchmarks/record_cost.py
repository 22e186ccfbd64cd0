"""The CPU that recording steps adds to a call, beside a checkout from before they were recorded.

The model answers in this process and at once, so the ratio is higher than against any server.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import dspy
from dspy import lm15
from shared.common import parser, record

import stratagem as sg

TASK = "question -> answer"
PACKAGES = ("data", "modules", "optimizers", "runtime", "signatures")


class Pipeline(dspy.Module):
    def __init__(self):
        self.stages = [dspy.Predict(TASK) for _ in range(4)]

    def forward(self, question):
        for stage in self.stages:
            question = stage(question=question).answer
        return dspy.Prediction(answer=question)


class Engine:
    """The same in both checkouts, which `ScriptedModel` is not."""

    def complete(self, request):
        is_xml = "<answer>" in str(request.system)
        text = "<answer>\n42\n</answer>" if is_xml else '{"answer": "42"}'
        message, usage = lm15.Message.assistant(text), lm15.Usage(100, 5)
        return lm15.Response(id=None, model="m", message=message, finish_reason="stop", usage=usage)


class AsyncEngine(Engine):
    async def complete(self, request):
        return super().complete(request)


def measure(calls):
    """Return the microseconds of CPU for one input of each workload."""
    rows = [dspy.Example(question=f"What is {n} times six?", answer="42") for n in range(calls)]
    rows = [row.with_inputs("question") for row in rows]
    few_shot = sg.FewShot(TASK, demos=rows[:16])

    async def awaited():
        for row in rows:
            await few_shot.acall(question=row.question)

    def evaluated(program):
        assert sg.evaluate(program, rows, metric=sg.metrics.exact_match).score.mean == 1

    workloads = {
        "a pattern with 16 demos, called": lambda: asyncio.run(awaited()),
        "a pattern with 16 demos, evaluated": lambda: evaluated(few_shot),
        "four plain stages, evaluated": lambda: evaluated(Pipeline()),
    }
    times = {}
    lm = dspy.LM("m", "chat", engine=Engine(), async_engine=AsyncEngine(), cache=False)
    for name, work in [*workloads.items()] * 2:  # The first pass warms up.
        with dspy.context(lm=lm):
            started = time.process_time()
            work()
            times[name] = 1e6 * (time.process_time() - started) / calls
    return times


def measure_checkout(checkout, calls):
    """Run `measure` in a process whose `stratagem` is that of the checkout."""
    with tempfile.TemporaryDirectory() as site:
        (package := Path(site, "stratagem")).mkdir()
        for part in [*(checkout / "app").iterdir(), *(checkout / name for name in PACKAGES)]:
            (package / part.name).symlink_to(part)
        path = os.pathsep.join([site, *sys.path])
        code = f"import json, record_cost; print(json.dumps(record_cost.measure({calls})))"
        env = os.environ | {"PYTHONPATH": path}
        return json.loads(subprocess.check_output([sys.executable, "-c", code], env=env))


def main():
    flags = parser(__doc__, data=False)
    flags.add_argument("--before", type=Path, required=True, help="the earlier checkout")
    flags.add_argument("--after", type=Path, default=Path(__file__).parents[1])
    flags.add_argument("--rounds", type=int, default=7)
    flags.add_argument("--calls", type=int, default=300)
    args = flags.parse_args()
    checkouts = {"before": args.before.resolve(), "after": args.after.resolve()}
    rounds = [
        {side: measure_checkout(path, args.calls) for side, path in checkouts.items()}
        for _ in range(args.rounds)
    ]
    result = {}
    for name in rounds[0]["before"]:
        times = {side: round(median(each[side][name] for each in rounds)) for side in checkouts}
        ratio = median(each["after"][name] / each["before"][name] for each in rounds)
        result[name] = times | {"ratio": round(ratio, 3)}
    record("record_cost", result)


if __name__ == "__main__":
    main()
