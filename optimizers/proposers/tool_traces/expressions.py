"""The terms of a chain as Python, for a pattern that writes code."""

import json
from collections.abc import Mapping
from typing import Any

from stratagem.optimizers.proposers.tool_traces.exploring import number_in
from stratagem.optimizers.proposers.tool_traces.terms import Arithmetic, Call, Part, Phrase, Term
from stratagem.runtime.authoring.worked_code import result_name


def expression_for(term: Term, wanted: Any, steps: Mapping[Term, int]) -> str | None:
    """Return code that computes `wanted` from the results, or None if it needs a literal.

    Args:
        steps: The number of each call's step.
    """
    if (code := _code_of(term, steps)) is None:
        return None
    if term.value == wanted:
        return code
    if isinstance(wanted, str):
        return f"str({code})" if str(term.value) == wanted else None
    number, code = number_in(term.value), _as_number(term, steps)
    if code is None or number is None or number == wanted:
        return code if number == wanted else None
    return f"round({code}, 2)" if round(number, 2) == wanted else None


def _code_of(term: Term, steps: Mapping[Term, int]) -> str | None:
    if isinstance(term, Call):
        return result_name(steps[term])
    if isinstance(term, Part) and Part.IN_TEXT not in term.path:
        keys = [json.dumps(key, ensure_ascii=False) for key in term.path if key != Part.COUNT]
        code = result_name(steps[term.call]) + "".join(f"[{key}]" for key in keys)
        return f"len({code})" if Part.COUNT in term.path else code
    if isinstance(term, Arithmetic):
        left, right = (_as_number(source, steps) for source in term.sources)
        if isinstance(term.right, Arithmetic) and term.operator == "/":
            right = right and f"({right})"
        return left and right and f"{left} {term.operator} {right}"
    return None


def _as_number(term: Term, steps: Mapping[Term, int]) -> str | None:
    number = number_in(term.value)
    if isinstance(term, Phrase):
        return str(number)
    code = _code_of(term, steps)
    if not isinstance(term.value, str):
        return code
    return code and f"{type(number).__name__}({code})" if "," not in term.value else None
