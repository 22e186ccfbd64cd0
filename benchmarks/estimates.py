"""What a dry run expects, beside what the five tasks' compiles spent. Needs no model."""

from five_tasks import CALLS
from publishing import searches
from shared.common import parser, record
from shared.tasks import TASKS

import stratagem as sg
from stratagem.optimizers.forecast import forecast_search


def compared(task, line):
    search = sg.DemoSearch(task.metric, budget=sg.Budget(calls=CALLS))
    setup = search._setup(task.student, trainset=task.train)
    options = {"calls": CALLS, "prices": (0, 0), "max_demos": search.max_demos, "rewrites": False}
    expected = forecast_search(setup.program, setup.split, **options)
    return {key: [int(getattr(expected, key)), line[key]] for key in ("calls", "tokens")}


if __name__ == "__main__":
    data, lines = parser(__doc__).parse_args().data, searches.optimizers()[searches.OURS]
    record("estimates", {name: compared(TASKS[name](data), line) for name, line in lines.items()})
