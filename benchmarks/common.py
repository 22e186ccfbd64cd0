"""What the benchmarks share: their flags, their data, and where results go."""

import argparse
import json
import random
from pathlib import Path

import stratagem as sg

SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
RESULTS = Path(__file__).with_name("results")
BANKING_LABELS = (
    "card_arrival",
    "change_pin",
    "declined_card_payment",
    "exchange_rate",
    "lost_or_stolen_card",
    "request_refund",
    "top_up_failed",
    "transaction_charged_twice",
)


def parser(description, model=None, data=True):
    flags = argparse.ArgumentParser(description=description)
    if data:
        flags.add_argument("--data", type=Path, required=True, help="the folder of public sets")
    if model:
        flags.add_argument("--model", default=model)
        flags.add_argument("--base-url", help="a server to use in place of the embedded model")
    return flags


def open_model(args, **options):
    if args.base_url:
        return sg.connect(args.model, base_url=args.base_url, **options)
    return sg.local(args.model, **options)


def rows(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def banking(data, part, seed=0):
    """The rows of the eight labels, shuffled."""
    chosen = [r for r in rows(data / "banking77" / f"{part}.jsonl") if r["label"] in BANKING_LABELS]
    return random.Random(seed).sample(chosen, len(chosen))


def record(name, result):
    """Print the result and keep it. It must quote no data."""
    text = json.dumps(result, indent=2)
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(text + "\n")
    print(text)
