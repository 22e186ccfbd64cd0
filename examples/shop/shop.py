"""A small shop in SQLite, and the tools of its support agent. All its data is made up."""

import sqlite3
from contextlib import closing

import dspy

import stratagem as sg

ITEMS = {"kettle": 35, "lamp": 48, "teapot": 22, "blanket": 60, "clock": 27, "mirror": 41}
STATUSES = ("delivered", "shipped", "being packed")
CUSTOMERS = 50
TABLES = """
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, customer, item, price, status);
CREATE TABLE IF NOT EXISTS conversations (customer, name, history, PRIMARY KEY (customer, name));
CREATE TABLE IF NOT EXISTS approvals (id TEXT PRIMARY KEY, customer, name, calls, state, is_taken);
"""


class Support(dspy.Signature):
    """You answer a shop's customer, briefly. Look their orders up before you speak of them."""

    message: str = dspy.InputField()
    history: dspy.History = dspy.InputField()
    reply: str = dspy.OutputField()


class Shop:
    """Each customer has three orders. Customer 1 has 101 to 103, and customer 2 has 201 to 203."""

    def __init__(self, path):
        self.path, items = path, list(ITEMS.items())
        orders = [
            (100 * customer + n + 1, customer, *items[(customer + n) % len(items)], STATUSES[n])
            for customer in range(1, CUSTOMERS + 1)
            for n in range(len(STATUSES))
        ]
        with closing(sqlite3.connect(path)) as database, database:
            database.executescript(TABLES)
            database.executemany("INSERT OR IGNORE INTO orders VALUES (?, ?, ?, ?, ?)", orders)

    def rows(self, statement, *values):
        with closing(sqlite3.connect(self.path, timeout=30)) as database:
            database.row_factory = sqlite3.Row
            return [dict(row) for row in database.execute(statement, values)]

    def change(self, statement, *values):
        """Return how many rows were changed."""
        with closing(sqlite3.connect(self.path, timeout=30)) as database, database:
            return database.execute(statement, values).rowcount

    @property
    def tools(self):
        return [self.my_orders, sg.Tool(self.refund, side_effects=True, approval=True)]

    @sg.read_only
    def my_orders(self, customer: sg.Provided[int]) -> list[dict]:
        """Lists the customer's orders."""
        return self.rows("SELECT id, item, price, status FROM orders WHERE customer = ?", customer)

    def refund(self, order_id: int, customer: sg.Provided[int]) -> str:
        """Refunds one of the customer's orders."""
        changed = self.change(
            "UPDATE orders SET status = 'refunded' "
            "WHERE id = ? AND customer = ? AND status != 'refunded'",
            order_id,
            customer,
        )
        if not changed:
            raise ValueError("The customer has no such order, or it has been refunded.")
        return f"Order {order_id} is refunded."
