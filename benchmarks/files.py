"""How long an artifact takes to load, and how reading a data file grows with its rows."""

import csv
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import openpyxl
import pyarrow
from pyarrow import parquet
from shared.common import parser, record

import stratagem as sg
from stratagem.data import atlas, tickets

MEASURE = """
import json, time
import stratagem as sg
sg.load, sg.read_examples  # The first use of a name imports its module.
{prepare}

def peak():  # Linux's own figure: getrusage would start from the parent's.
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) / 1024

memory, started = peak(), time.perf_counter()
{work}
print(json.dumps([time.perf_counter() - started, peak() - memory]))
"""


def measured(prepare, work):
    """Seconds and added megabytes, in a new process after its imports."""
    command = [sys.executable, "-c", MEASURE.format(prepare=prepare, work=work)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def write(file, count):
    known = tickets()
    rows = [["text", "price", "label"]]
    rows += [[f"{n} {known[n % 200].text}", n / 4, known[n % 200].label] for n in range(count)]
    if file.suffix == ".xlsx":
        sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
        for row in rows:
            sheet.append(row)
        book.save(file)
    elif file.suffix == ".parquet":
        parquet.write_table(pyarrow.table(list(zip(*rows[1:], strict=True)), names=rows[0]), file)
    elif file.suffix == ".csv":
        with file.open("w", encoding="utf-8", newline="") as out:
            csv.writer(out).writerows(rows)
    else:
        file.write_text("\n".join(json.dumps(dict(zip(rows[0], r, strict=True))) for r in rows[1:]))


flags = parser(__doc__, data=False)
flags.add_argument("--rows", type=int, default=10_000, help="read so many, and ten times as many")
fewer = flags.parse_args().rows
with tempfile.TemporaryDirectory() as folder:
    loading, reading, file = {}, {}, Path(folder, "program.json")
    agent = sg.ReAct(
        "question -> answer", tools=[atlas().look_up, sg.calculator], demos=atlas().solutions[:4]
    )
    for name, program, prepare in (
        ("FewShot, 24 demos", sg.FewShot("text -> label", demos=tickets()[:24]), "tools = []"),
        ("ReAct, 4 demos", agent, "tools = [sg.data.atlas().look_up, sg.calculator]"),
    ):
        sg.save(program, file)
        times = [measured(prepare, f"sg.load({str(file)!r}, tools=tools)")[0] for _ in range(3)]
        loading[name] = round(1000 * statistics.median(times), 1)
    for suffix in (".csv", ".jsonl", ".parquet", ".xlsx"):
        figures = []
        for count in (fewer, 10 * fewer):
            write(file := Path(folder, f"data{suffix}"), count)
            work = f"sg.read_examples({str(file)!r}, 'text, price: float -> label')"
            figures.append(
                measured("import dspy, openpyxl, pyarrow.parquet; sg.ZeroShot('a -> b')", work)
            )
        reading[suffix] = {
            unit: [round(small, 2), round(large, 2), round(large / small, 1)]
            for unit, small, large in zip(("seconds", "megabytes"), *figures, strict=True)
        }
record(
    "files",
    {"milliseconds to load": loading, f"{fewer:,} rows, {10 * fewer:,}, and the ratio": reading},
)
