"""Tools, and short ways to script tool patterns."""

import stratagem as sg


@sg.read_only
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@sg.read_only
def echo(text: str) -> str:
    """Says it back."""
    return text


@sg.read_only
def fail(why: str = "broken") -> str:
    raise RuntimeError(why)


def call(tool, **args):
    return {"tool": tool, "args": args}


def act(*calls, thought="Hm."):
    return {"thought": thought, "action": list(calls)}


def finish(answer):
    return {"thought": "Done.", "action": {"answer": answer}}


def step(number, tool, **args):
    return {"id": number, "purpose": f"Step {number}", "call": call(tool, **args)}


def plan(*steps):
    return {"plan": list(steps)}


def ref(number):
    return {"result_of": number}


def join(*pieces):
    return {"join": list(pieces)}


def results(out):
    return [made.observation for made in out.run.steps if hasattr(made, "observation")]
