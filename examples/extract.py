"""Compile an extractor, and use it in another process to write typed records.

python examples/extract.py compile extractor.json
python examples/extract.py run extractor.json messages.txt orders.jsonl
"""

import argparse
import datetime
import enum
import random
from decimal import Decimal
from pathlib import Path

import dspy
import pydantic

import stratagem as sg


def task_and_examples():
    """The classes are made in here, to show that `run` does without them."""

    class Shipping(enum.Enum):
        STANDARD = "standard"
        EXPRESS = "express"

    class Order(pydantic.BaseModel):
        item: str
        quantity: int = pydantic.Field(ge=1)
        price: Decimal | None = None
        due: datetime.date | None = None
        shipping: Shipping | None = None

    class ReadOrder(dspy.Signature):
        """Read the order. Leave out what the message doesn't say."""

        message: str = dspy.InputField()
        order: Order = dspy.OutputField()

    rng, examples = random.Random(0), []
    for _ in range(60):
        item, quantity = rng.choice(["kettles", "mugs", "lamps", "towels"]), rng.randint(2, 40)
        price, shipping = Decimal(rng.randint(150, 9000)) / 100, rng.choice(list(Shipping))
        due = datetime.date(2027, 1, 1) + datetime.timedelta(rng.randrange(365))
        details = {
            "price": (price, f" at {price} each"),
            "due": (due, f" by {due.day} {due:%B %Y}"),
            "shipping": (shipping, f", with {shipping.value} shipping"),
        }
        said = {name: detail for name, detail in details.items() if rng.random() < 0.6}
        message = f"Please send {quantity} {item}{''.join(text for _, text in said.values())}."
        order = Order(item=item, quantity=quantity, **{k: value for k, (value, _) in said.items()})
        examples.append(dspy.Example(message=message, order=order).with_inputs("message"))
    return ReadOrder, examples


def compile_extractor(file):
    task, examples = task_and_examples()
    search = sg.DemoSearch(sg.metrics.fields(), budget=sg.Budget(calls=60), max_demos=8)
    sg.save(search.compile(sg.FewShot(task), trainset=examples), file)
    print(search.report)


def run_extractor(file, messages, records):
    extractor = sg.load(file)
    with records.open("w", encoding="utf-8") as output:
        for message in filter(None, messages.read_text("utf-8-sig").splitlines()):
            order = extractor(message=message).order
            print(repr(order))
            output.write(order.model_dump_json() + "\n")


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description="Compile an extractor of orders, or run it.")
    flags.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    flags.add_argument("--base-url", help="without it, the model runs in this process")
    commands = flags.add_subparsers(dest="command", required=True)
    commands.add_parser("compile").add_argument("file")
    running = commands.add_parser("run")
    for name in ("file", "messages", "records"):
        running.add_argument(name, type=Path)
    args = flags.parse_args()
    lm = sg.connect(args.model, base_url=args.base_url) if args.base_url else sg.local(args.model)
    with dspy.context(lm=lm):
        if args.command == "compile":
            compile_extractor(args.file)
        else:
            run_extractor(args.file, args.messages, args.records)
