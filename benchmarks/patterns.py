"""Every pattern on a public task that suits it."""

from functools import partial

import dspy
from shared.common import LARGER_MODEL, Journal, open_model, parser, scored
from shared.tasks import TASKS

import stratagem as sg

flags = parser(__doc__, LARGER_MODEL)
flags.add_argument("-n", type=int, default=20, choices=range(1, 101), metavar="N", help="inputs")
flags.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
flags.add_argument("--only", nargs="+", help="some of the programs")
flags.add_argument("--dev", action="store_true", help="print the replies to other inputs")
args = flags.parse_args()


def measure(task, program):
    if isinstance(program, sg.SelfDiscover):
        program.discover(task.examples[-2:])
    examples = task.examples[100 * args.dev :][: args.n]
    return scored(program, examples, task.metric, show=args.dev)


dspy.configure(lm=open_model(args, max_tokens=400))
journal = Journal("patterns")
for task_name in args.tasks:
    task = TASKS[task_name](args.data)
    for name in filter((args.only or task.programs).__contains__, task.programs):
        work = partial(measure, task, task.programs[name])
        if args.dev:
            print(name, work())
        else:
            journal.once(work, model=args.model, task=task_name, program=name, n=args.n)
