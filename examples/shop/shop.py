"""A small shop in SQLite, and the tools of its support agent. All its data is made up."""

import sqlite3
from contextlib import closing

import dspy
from fastapi import HTTPException

import stratagem as sg

ITEMS = {"kettle": 35, "lamp": 48, "teapot": 22, "blanket": 60, "clock": 27, "mirror": 41}
STATUSES = ("delivered", "shipped", "being packed")
CUSTOMERS = 50
DATABASE = "shop.db"


class Support(dspy.Signature):
    """You answer a shop's customer, briefly. Look their orders up before you speak of them."""

    message: str = dspy.InputField()
    history: dspy.History = dspy.InputField()
    reply: str = dspy.OutputField()


def create_database():
    """Each customer has three orders. Customer 1 has 101 to 103, and customer 2 has 201 to 203."""
    items = list(ITEMS.items())
    orders = [
        (100 * customer + n + 1, customer, *items[(customer + n) % len(items)], STATUSES[n])
        for customer in range(1, CUSTOMERS + 1)
        for n in range(len(STATUSES))
    ]
    execute("CREATE TABLE IF NOT EXISTS orders (id PRIMARY KEY, customer, item, price, status)")
    for order in orders:
        execute("INSERT OR IGNORE INTO orders VALUES (?, ?, ?, ?, ?)", *order)


def execute(statement, *values):
    with closing(sqlite3.connect(DATABASE, timeout=30)) as database, database:
        database.row_factory = sqlite3.Row
        return [dict(row) for row in database.execute(statement, values)]


@sg.read_only
def my_orders(customer: sg.Provided[int]) -> list[dict]:
    """Lists the customer's orders."""
    return execute("SELECT id, item, price, status FROM orders WHERE customer = ?", customer)


def refund(order_id: int, customer: sg.Provided[int]) -> str:
    """Refunds one of the customer's orders."""
    refunded = execute(
        "UPDATE orders SET status = 'refunded' "
        "WHERE id = ? AND customer = ? AND status != 'refunded' RETURNING id",
        order_id,
        customer,
    )
    if not refunded:
        raise ValueError("The customer has no such order, or it has been refunded.")
    return f"Order {order_id} is refunded."


tools = [my_orders, sg.Tool(refund, side_effects=True, approval=True)]


def customer_of(request):
    """Return the provided values for a request. A real shop takes the customer from its login."""
    if not (customer := request.headers.get("X-Customer", "")).isdecimal():
        raise HTTPException(401, "Name the customer in X-Customer.")
    return {"customer": int(customer)}


if __name__ == "__main__":
    create_database()
