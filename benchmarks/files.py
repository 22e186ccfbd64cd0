"""CPU time to load an artifact, and the time and memory to read a data file."""

import csv
import json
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
import gc, json, os, time
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads would count as CPU time.
import stratagem as sg
sg.load, sg.read_examples  # The first use of a name imports its module.
{prepare}

def peak():  # Linux's own figure: getrusage would start from the parent's.
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) / 1024

gc.collect()
memory, started = peak(), time.process_time()
{work}
print(json.dumps([time.process_time() - started, peak() - memory]))
"""
TASK = "text, price: float -> label"
# Each reader runs once on a small file first, so that no import is measured.
READERS = """
import csv, dspy

def stratagem(file):
    return sg.read_examples(file, {task!r})

def baseline(file):
    with open(file, encoding="utf-8", newline="") as lines:
        return [dspy.Example(**row).with_inputs("text", "price") for row in csv.DictReader(lines)]

{reader}({small!r})
"""


def measure(prepare, work):
    """Return CPU seconds and added megabytes, in a new process after its imports."""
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
flags.add_argument("--rows", type=int, default=100_000, help="the rows in each file")
count = flags.parse_args().rows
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
        seconds, _ = measure(prepare, f"sg.load({str(file)!r}, tools=tools)")
        loading[name] = round(1000 * seconds, 1)
    for name, reader, suffix, rows in (
        ("csv and dspy.Example", "baseline", ".csv", count),
        ("CSV", "stratagem", ".csv", count),
        ("JSON Lines", "stratagem", ".jsonl", count),
        ("Parquet", "stratagem", ".parquet", count),
        ("xlsx", "stratagem", ".xlsx", count // 5),
    ):
        write(small := Path(folder, f"small{suffix}"), 200)
        write(file := Path(folder, f"data{suffix}"), rows)
        prepare = READERS.format(task=TASK, reader=reader, small=str(small))
        seconds, megabytes = measure(prepare, f"examples = {reader}({str(file)!r})")
        reading[name] = {
            "rows": rows,
            "microseconds per row": round(1e6 * seconds / rows, 1),
            "bytes per row": round(2**20 * megabytes / rows),
        }
ratios = {
    unit: round(reading["CSV"][unit] / reading["csv and dspy.Example"][unit], 2)
    for unit in ("microseconds per row", "bytes per row")
}
record(
    "files",
    {"milliseconds to load": loading, "reading": reading, "CSV over the baseline": ratios},
)
