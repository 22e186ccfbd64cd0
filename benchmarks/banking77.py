"""Compile on eight banking77 labels with the CLI, then score on those labels' test rows."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import SMALL_MODEL, banking, parser, record

flags = parser(__doc__, SMALL_MODEL)
flags.add_argument("--seed", type=int, default=0)
args = flags.parse_args()


def stratagem(*arguments):
    command = [Path(sys.executable).with_name("stratagem"), *arguments, "--json"]
    command += ["--model", args.model, *(["--base-url", args.base_url] if args.base_url else [])]
    started = time.monotonic()
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return result | {"seconds": round(time.monotonic() - started)}


with tempfile.TemporaryDirectory() as folder:
    train, test, program = (Path(folder, name) for name in ("a.jsonl", "b.jsonl", "program.json"))
    for path, part in (
        (train, banking(args.data, "train", args.seed)[:120]),
        (test, banking(args.data, "test")),
    ):
        path.write_text("".join(json.dumps(row) + "\n" for row in part))
    options = ["--signature", "text -> label", "--max-calls", "400", "--seed", str(args.seed)]
    compiled = stratagem("compile", train, *options, "--storage", ":memory:", "-o", program)
    del compiled["artifact"]
    tested = stratagem("eval", program, test)
record(f"banking77-seed{args.seed}", {"compile": compiled, "test": tested})
