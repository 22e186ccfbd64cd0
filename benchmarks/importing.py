"""Importing Stratagem and reaching `load`, beside importing DSPy and reaching `Predict`."""

import os
import subprocess
import sys
from statistics import median

from shared.common import SCRATCH, record

ROUNDS = 15
STATEMENTS = {
    "dspy": "import dspy; dspy.Predict",
    "stratagem": "import stratagem; stratagem.load",
}
# Both have their bytecode cached, as after an installation.
ENV = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(SCRATCH / "bytecode")}
TIMED = "import time; started = time.perf_counter(); {}; print(time.perf_counter() - started)"


def seconds(statement):
    return float(subprocess.check_output([sys.executable, "-c", TIMED.format(statement)], env=ENV))


def main():
    _warming_up, *rounds = [
        {name: seconds(statement) for name, statement in STATEMENTS.items()}
        for _ in range(1 + ROUNDS)
    ]
    times = {name: round(median(each[name] for each in rounds), 3) for name in STATEMENTS}
    record("importing", times | {"ratio": round(times["stratagem"] / times["dspy"], 2)})


if __name__ == "__main__":
    main()
