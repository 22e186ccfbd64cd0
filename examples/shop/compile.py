"""Compile the support agent from examples, and save it.

python examples/shop/compile.py agent.json
"""

import argparse
import json

import dspy
from shop import Support

import stratagem as sg

# Demos end up in every customer's prompt, so they are about orders that are nobody's.
ORDERS = [
    {"id": 11, "item": "vase", "price": 19, "status": "shipped"},
    {"id": 12, "item": "rug", "price": 75, "status": "being packed"},
    {"id": 13, "item": "towel", "price": 12, "status": "delivered"},
]
NEW = dspy.History(messages=[])
LOOK_UP = {"purpose": "Look the orders up.", "tool": "my_orders", "args": {}, "result": ORDERS}


@sg.read_only
def my_orders() -> list[dict]:
    """Lists the customer's orders."""
    return ORDERS


def refund(order_id: int) -> str:
    """Refunds one of the customer's orders."""
    return f"Order {order_id} is refunded."  # A search must not refund anything real.


def worked(message, steps, reply, history=NEW):
    inputs = {"message": message, "history": history}
    return sg.Worked(inputs=inputs, steps=steps, outputs={"reply": reply})


def refunding(order, result):
    purpose = f"Refund order {order}."
    return {"purpose": purpose, "tool": "refund", "args": {"order_id": order}, "result": result}


def after_a_question():
    turn = {"message": "Has my vase left?", "reply": "Your vase is shipped."}
    found = {**LOOK_UP, "result": json.dumps(ORDERS)}
    return dspy.History(messages=[turn | {"_tool_results": [found]}])


def demos():
    return [
        worked("Is my rug on its way?", [LOOK_UP], "Your rug is being packed."),
        worked(
            "The towel is torn, so I'd like a refund.",
            [LOOK_UP, refunding(13, "Order 13 is refunded.")],
            "Your towel is refunded.",
        ),
        worked("And what did the rug cost?", [], "Your rug cost 75.", after_a_question()),
    ]


def examples():
    """Each has what a right reply must say."""
    asked = [
        (message.format(**order), history, str(order.get(fact, fact)))
        for order in ORDERS
        for message, history, fact in [
            ("Where is my {item}?", NEW, "status"),
            ("How much did I pay for the {item}?", NEW, "price"),
            ("Please refund my {item}.", NEW, "refunded"),
            ("What is the status of order {id}?", NEW, "status"),
            ("What was the price of my {item}?", after_a_question(), "price"),
            ("I want my money back for the {item}.", after_a_question(), "refunded"),
        ]
    ]
    return [
        dspy.Example(message=message, history=history, fact=fact).with_inputs("message", "history")
        for message, history, fact in asked
    ]


def says_the_fact(example, prediction):
    """It must also have refunded if it says so, and only then."""
    has_refunded = any(step.role == "refund" for step in prediction.run.steps)
    return example.fact in prediction.reply and has_refunded == (example.fact == "refunded")


def compile_agent(path, calls=120):
    agent = sg.ReAct(Support, tools=[my_orders, refund], max_steps=4, demos=demos())
    search = sg.DemoSearch(says_the_fact, budget=sg.Budget(calls=calls), max_demos=4)
    sg.save(search.compile(agent, trainset=examples()), path)
    return search.report


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description="Compile the shop's support agent.")
    flags.add_argument("file")
    flags.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    flags.add_argument("--base-url", help="without it, the model runs in this process")
    args = flags.parse_args()
    lm = sg.connect(args.model, base_url=args.base_url) if args.base_url else sg.local(args.model)
    with dspy.context(lm=lm):
        print(compile_agent(args.file))
