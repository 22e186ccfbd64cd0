"""Reading tests out of text, and running them against code."""

import ast
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from stratagem.runtime.common.text import shorten
from stratagem.runtime.sandbox.advice import without_line
from stratagem.runtime.sandbox.session import Session

_SECONDS_A_TEST = 2.0
_MOST_RESETS = 3  # After so many limits, the other tests would very likely meet them too.
_LONGEST_TEST, _LONGEST_VALUE = 300, 200
_NO_CLASSES = "A class of tests can't be run. Write asserts or test functions."
_UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


@dataclass(frozen=True)
class Statement:
    """A test, or a statement that prepares for the tests after it.

    Attributes:
        text: As it was written.
        code: What is run. A test fails if this raises.
    """

    text: str
    code: str
    is_test: bool


@dataclass(frozen=True)
class Failure:
    test: str
    why: str

    def __str__(self) -> str:
        return f"{shorten(self.test, _LONGEST_TEST)}\n{self.why}"


def statements_in(texts: Iterable[str]) -> list[Statement]:
    """Raises `SyntaxError` for a text that is neither Python nor has a docstring's examples."""
    return [statement for text in texts for statement in _read(text)]


def readable_statements_in(text: str) -> list[Statement]:
    """For tests that a model wrote. If they don't parse, its one-line asserts that do are kept."""
    try:
        return _read(text)
    except SyntaxError:
        lines = [line.strip() for line in text.splitlines() if line.strip().startswith("assert ")]
        return statements_in(line for line in lines if _parsed(line))


async def failures_of(code: str, statements: Sequence[Statement]) -> list[Failure]:
    """One for each test that fails. If the code itself can't be run, that is all of them."""
    failures, setup, resets, is_ready = list[Failure](), [_as_imported(code)], 0, False
    async with Session(seconds=_SECONDS_A_TEST) as session:
        for at, statement in enumerate(statements):
            for piece in () if is_ready else setup:
                if error := (await session.run(f"{piece}\nNone")).error:
                    return failures + _all_failing(statements[at:], error)
            execution = await session.run(statement.code)
            is_ready, resets = not execution.was_reset, resets + execution.was_reset
            if statement.is_test:
                if why := without_line(execution.error, "_got") or execution.value:
                    failures.append(Failure(statement.text, str(why)))
            elif not execution.error:
                setup.append(statement.code)
            elif not statement.text.startswith(("import ", "from ")):  # It may never be used.
                return failures + _all_failing(statements[at:], execution.error)
            if resets == _MOST_RESETS:
                why = "Not run, since the tests before it kept reaching a limit."
                return failures + _all_failing(statements[at + 1 :], why)
    return failures


def _as_imported(code: str) -> str:
    """Without its part for `__main__`, which a test that imported the code would not run."""
    if "__main__" not in code or (module := _parsed(code)) is None:
        return code
    module.body = [node for node in module.body if not _is_for_main(node)]
    return ast.unparse(module)


def _is_for_main(node: ast.stmt) -> TypeGuard[ast.If]:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _all_failing(statements: Sequence[Statement], why: str) -> list[Failure]:
    return [Failure(statement.text, why) for statement in statements if statement.is_test]


def _parsed(text: str) -> ast.Module | None:
    try:
        return ast.parse(textwrap.dedent(text).strip())
    except _UNREADABLE:
        return None


def _read(text: str) -> list[Statement]:
    module = _parsed(text)
    nodes = module.body if module else []
    nodes = [each for node in nodes for each in (node.body if _is_for_main(node) else [node])]
    statements = [_statement(node) for node in nodes]
    tests = {statement.text for statement in statements if statement.is_test}
    # A test function is run where it is defined, so a later call of it is left out.
    statements = [each for each in statements if each.is_test or each.text not in tests]
    if not any(statement.is_test for statement in statements) and ">>>" in text:
        return _examples(text)
    if module is None:
        raise SyntaxError(f"{shorten(text.strip(), _LONGEST_TEST)!r} is not Python")
    return statements


def _examples(text: str) -> list[Statement]:
    """A docstring's examples, compared by value. One whose result is no Python is left out."""
    import doctest

    lines = [line.strip().removesuffix('"""').removesuffix("'''") for line in text.splitlines()]
    try:
        examples = doctest.DocTestParser().get_examples("\n".join(lines))
    except ValueError as error:
        raise SyntaxError(f"an example can't be read ({error})") from None
    modules = filter(None, (_parsed(_as_code(example)) for example in examples))
    return [_statement(node) for each in modules for node in each.body]


def _as_code(example: Any) -> str:
    source, wanted = example.source.strip(), example.want.strip()
    if raised := re.match(r"\w+", example.exc_msg or ""):
        attempt = f"try:\n{textwrap.indent(source, '    ')}\nexcept {raised[0]}:\n    pass"
        return f"{attempt}\nelse:\n    assert False, 'It raised no {raised[0]}.'"
    if wanted and source.startswith("print("):
        return f"assert {_as_printed(source)} == {wanted!r}"
    result = wanted if _parsed(f"_ = {wanted}") else wanted.partition("\n")[0]
    return f"assert ({source}\n) == ({result}\n)" if result else source


def _as_printed(source: str) -> str:
    """An expression for the line that this call of `print` writes."""
    match (module := _parsed(source)) and module.body:
        case [ast.Expr(value=ast.Call(args=[_, _, *_] as args))]:
            return " + ' ' + ".join(f"str({ast.unparse(each)})" for each in args)
    return f"str{source.removeprefix('print')}"


def _statement(node: ast.stmt) -> Statement:
    """A test's code gives a text if it fails without an error."""
    text = ast.unparse(node)
    match node:
        case ast.Assert(test=test):
            return Statement(f"assert {ast.unparse(test)}", _checking(test), is_test=True)
        case ast.Expr(value=ast.Compare() as test):
            return Statement(f"assert {text}", _checking(test), is_test=True)
        case ast.FunctionDef(name=name, args=ast.arguments(args=[])) if name.startswith("test"):
            return Statement(f"{name}()", f"{text}\n{name}()\nNone", is_test=True)
        case ast.Expr(value=ast.Call(func=ast.Name(id=name))) if name != "print":
            return Statement(text, f"{text}\nNone", is_test=name.startswith("check"))
        case ast.ClassDef(name=name) if name.startswith("Test"):
            return Statement(f"class {name}", repr(_NO_CLASSES), is_test=True)
        case ast.FunctionDef() | ast.ClassDef():
            return Statement(text, text, is_test=False)
    has_assert = any(isinstance(each, ast.Assert) for each in ast.walk(node))
    return Statement(text, f"{text}\nNone", is_test=has_assert)


def _checking(test: ast.expr) -> str:
    """Code that keeps the value of the test's call, so as to tell it if the test fails."""
    calls = (node for node in _always_evaluated(test) if isinstance(node, ast.Call))
    wrappers = (
        "abs",
        "len",
        "round",
        "set",
        "sorted",
        "list",
        "tuple",
        "isinstance",
        "math.isclose",
    )
    subject = next((call for call in calls if ast.unparse(call.func) not in wrappers), None)
    subject_or_whole = subject or (test.left if isinstance(test, ast.Compare) else test)
    source = ast.unparse(subject_or_whole)

    class Keeping(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            if node is subject_or_whole:  # In its place, since it may change what others read.
                return ast.NamedExpr(ast.Name("_got"), subject_or_whole)
            return self.generic_visit(node)

    condition = ast.unparse(Keeping().visit(test))
    said = f"{shorten(source, _LONGEST_VALUE)} {'returned' if subject else 'is'} "
    return f"None if ({condition}) else {said!r} + repr(_got)[:{_LONGEST_VALUE}]"


def _always_evaluated(node: ast.expr) -> Iterable[ast.expr]:
    """The expression and its parts, less those in branches and in scopes of their own."""
    yield node
    match node:
        case ast.Compare(left=left, comparators=[right, *_]) | ast.BinOp(left=left, right=right):
            parts = [left, right]
        case ast.UnaryOp(operand=only) | ast.Subscript(value=only) | ast.BoolOp(values=[only, *_]):
            parts = [only]
        case ast.Call(args=args):
            parts = [arg for arg in args if not isinstance(arg, ast.Starred)]
        case _:
            parts = []
    for part in parts:
        yield from _always_evaluated(part)
