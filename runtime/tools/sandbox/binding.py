"""Static analysis that decides which of the tests' names refer to the code under test.

The code and the tests have separate namespaces. A name that only the code defines is the code's.
A name that both define, builtins included, is the code's if some assertion would otherwise check
nothing of the code. If not, it is a helper of the tests.
"""

import ast
import builtins
import importlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeGuard

from stratagem.runtime.tools.sandbox.suite import (
    ENTRY_POINT,
    Definition,
    Function,
    always_fails,
    callee,
    has_assertion,
    is_assertion,
    names_in,
    parse,
)

Scope = Function | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

BUILTINS = frozenset(dir(builtins))
FRAMEWORKS = ("pytest", "unittest")
# Calls that usually wrap the value under test, as in `abs(f(x) - 1) < 1e-6`.
WRAPPERS = {"abs", "len", "round", "set", "sorted", "list", "tuple", "isinstance", "isclose"}
# Only these are imported on the host, to expand `import *`.
_SAFE_MODULES = {
    *("math", "re", "json", "itertools", "functools", "collections", "datetime", "decimal"),
    *("statistics", "random", "typing", "dataclasses", "copy", "time", "base64"),
}
_Flows = dict[str, set[str]]


def is_library(module: str | None) -> bool:
    """False for a module such as `solution`, by which the tests mean the code under test."""
    return (module or "").partition(".")[0] in {*sys.stdlib_module_names, *FRAMEWORKS}


def variables_of(scope: ast.AST) -> set[str]:
    """Return the parameters and assigned variables of one scope."""
    nodes = list(_own_nodes(scope))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)}
    caught = {node.name for node in nodes if isinstance(node, ast.ExceptHandler) and node.name}
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    return (stored - set(_lambdas(nodes))) | caught | parameters


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    pending = list(ast.iter_child_nodes(scope))
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, Scope | ast.ClassDef):
            pending += ast.iter_child_nodes(node)


def _lambdas(nodes: Iterable[ast.AST]) -> dict[str, ast.Lambda]:
    """Return the functions that are defined by assignment, as in `add = lambda a, b: a + b`."""
    found = {}
    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Lambda() as function):
                found[name] = function
    return found


def _imports(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if alias.name != "*":
                    yield alias.asname or alias.name.partition(".")[0]
                elif isinstance(node, ast.ImportFrom) and node.module in _SAFE_MODULES:
                    module = importlib.import_module(node.module)
                    yield from getattr(module, "__all__", dir(module))


def _free_names(node: ast.AST) -> set[str]:
    names = {node.id} if isinstance(node, ast.Name) else set()
    for child in _own_nodes(node):
        if isinstance(child, Scope | ast.ClassDef | ast.Name):
            names |= _free_names(child)
    return names - variables_of(node) if isinstance(node, Scope) else names


def _is_stub(node: Definition) -> bool:
    """True for a function with no implementation, such as the signature in a task's prompt."""
    return isinstance(node, Function) and all(
        isinstance(each, ast.Pass)
        or (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
        or ast.unparse(each).startswith("raise NotImplementedError")
        for each in node.body
    )


class Solution:
    """The top-level names of the code under test.

    Attributes:
        names: All that it binds.
        own: Those that it does not import.
        callables: Its functions and classes.
        public: The callables that the rest of the code does not use.
        mentioned: Every name that occurs in it.
    """

    def __init__(self, code: str) -> None:
        module = parse(code) or ast.Module([], [])
        module.body = [node for node in module.body if "__name__" not in _condition_names(node)]
        nodes = list(_own_nodes(module))
        definitions = [node for node in nodes if isinstance(node, Definition)]
        self.callables = {node.name for node in definitions} | set(_lambdas(nodes))
        if not nodes:  # The sandbox accepts newer syntax than the host may.
            self.callables = set(re.findall(r"(?m)^(?:async def|def|class) +(\w+)", code))
        self.own = self.callables | variables_of(module)
        self.names = self.own | set(_imports(nodes))
        self.public = self.callables - {
            name for node in definitions for name in _free_names(node) - {node.name}
        }
        self.mentioned = names_in(module)


def _condition_names(node: ast.stmt) -> set[str]:
    return names_in(node.test) if isinstance(node, ast.If) else set()


class Binding:
    """Resolves the names of a suite's statements against a solution.

    Attributes:
        under_test: The names that refer to the solution.
        ambiguous: Shared names that may be either a helper of the tests or a function under test.
        missing: Functions that the tests define and check, and that the solution lacks.
        variables: The tests' global variables.
        builtin_scopes: Assertions in which builtins keep their meaning, even if under test.
    """

    def __init__(self, solution: Solution, statements: Sequence[ast.Module]) -> None:
        module = ast.Module([node for each in statements for node in each.body], [])
        nodes = list(ast.walk(module))
        methods = {each for n in nodes if isinstance(n, ast.ClassDef) for each in n.body}
        definitions = [n for n in nodes if isinstance(n, Definition) and n not in methods]
        implemented = [node for node in definitions if not _is_stub(node)]
        self._functions = {node.name for node in implemented} | set(_lambdas(nodes))
        self._functions |= set(_imports(n for n in nodes if isinstance(n, ast.ImportFrom)))
        defined = self._functions | set(_imports(nodes))
        self.variables = variables_of(module)
        self._solution = solution
        self._shared = (solution.names & defined | solution.callables & BUILTINS) - self.variables
        self.under_test = solution.names - defined - BUILTINS - self.variables
        # Anchors are the names that show an assertion to be about the solution.
        self._anchors = self.under_test & solution.own | {ENTRY_POINT}
        self._anchors |= self.variables & solution.callables  # As in `solver = solver()`.
        # Instances cross between the two sides, so both must use one class.
        classes = {
            n.name for n in implemented if isinstance(n, ast.ClassDef) and not has_assertion(n)
        }
        self.under_test |= classes & self._shared

        self._bodies = {node.name: _free_names(node) for node in implemented}
        self._bodies |= {name: _free_names(node) for name, node in _lambdas(nodes).items()}
        self._arguments = _argument_flows(nodes)
        self._assertions = list[tuple[ast.stmt, _Flows, set[str]]]()
        self._inputs = dict[ast.stmt, set[str]]()
        flows = _Flows()
        for node in module.body:
            self._inputs[node] = _expand(_free_names(node), flows)
            self._trace(node, flows, set())
        self.ambiguous, self.builtin_scopes = set[str](), set[ast.stmt]()
        self._resolve()

    def _trace(self, node: ast.AST, flows: _Flows, control: set[str]) -> None:
        """Record the names that each variable and assertion depends on, in source order."""
        if isinstance(node, Function):
            flows = flows | {name: set() for name in variables_of(node)}
            incoming = _expand(self._arguments[node.name] | names_in(*node.decorator_list), flows)
            incoming |= _expand(names_in(*node.args.defaults), flows)
            flows |= {arg.arg: incoming | self._arguments[f".{arg.arg}"] for arg in node.args.args}
            if any(map(always_fails, node.body)):
                control = _expand(_free_names(node), flows)
        elif isinstance(node, ast.stmt) and not isinstance(node, ast.ClassDef):
            is_block = hasattr(node, "body") or isinstance(node, ast.Match)
            is_whole = not is_block or isinstance(node, ast.Try | ast.With)
            parts = [node] if is_whole else _header(node)
            read = {name for part in parts for name in _free_names(part)}
            sources = _expand(_free_names(node.value) if _is_rebinding(node) else read, flows)
            if is_assertion(node):
                checked = sources | control if always_fails(node) else sources
                self._assertions.append((node, dict(flows), checked))
            elif not isinstance(node, ast.Try) and not _lambdas([node]):
                self._assign(node, _header(node), flows, sources | control)
            control = control | sources
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                self._trace(child, flows, control)

    def _assign(
        self, node: ast.stmt, parts: list[ast.AST], flows: _Flows, sources: set[str]
    ) -> None:
        names = [each for part in parts for each in ast.walk(part) if isinstance(each, ast.Name)]
        stored = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        calls = [each for part in parts for each in ast.walk(part) if isinstance(each, ast.Call)]
        mutated = names_in(*calls) if stored or hasattr(node, "body") else names_in(*parts)
        for name in (mutated & flows.keys()) - stored:
            flows[name] = flows[name] | sources
        flows |= dict.fromkeys(stored, sources if _is_rebinding(node) else sources - stored)

    def _reach(self, names: set[str], stop: set[str]) -> set[str]:
        """Return the names and all that the tests' functions among them use, except for `stop`."""
        found, pending = set[str](), set(names)
        while pending:
            found.add(name := pending.pop())
            if name not in stop:
                pending |= self._bodies.get(name, set()) - found
        return found

    def _resolve(self) -> None:
        checkers = {name for name in self._shared if re.match("check$|assert", name)}
        for node, flows, names in self._assertions:
            reached = self._reach(names, self._shared - checkers)
            shared = reached & self._shared
            if not reached & self._anchors:
                self.under_test |= shared - WRAPPERS - checkers or shared
                continue
            self.builtin_scopes.add(node)
            for call in ast.walk(node):
                if (
                    isinstance(call, ast.Call)
                    and _expand(names_in(*call.args), flows) & self._anchors
                ):
                    self.ambiguous |= {callee(call)} & shared & self._solution.public
        self.ambiguous -= self.under_test | BUILTINS | checkers
        helpers, unrelated = set[str](), set[str]()
        for _, _, names in self._assertions:
            reached = self._reach(names, self.under_test)
            (helpers if self._uses_solution(reached) else unrelated).update(reached)
        self.missing = (unrelated - helpers - self._solution.names) & self._functions

    def _uses_solution(self, names: set[str]) -> bool:
        return bool(names & (self.under_test | self._anchors))

    def dependencies(self, statement: ast.Module) -> set[str]:
        names = {name for node in statement.body for name in self._inputs[node]}
        return self._reach(names, self.under_test)

    def uses_solution(self, statement: ast.Module) -> bool:
        return self._uses_solution(self.dependencies(statement))


def _expand(names: set[str], flows: _Flows) -> set[str]:
    return {source for name in names for source in flows.get(name, {name})}


def _is_rebinding(node: ast.stmt) -> TypeGuard[ast.Assign]:
    return isinstance(node, ast.Assign) and all(isinstance(each, ast.Name) for each in node.targets)


def _header(node: ast.stmt) -> list[ast.AST]:
    """Return a statement's own expressions, without the statements nested in it."""
    return [
        part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr | ast.withitem)
    ]


def _argument_flows(nodes: Iterable[ast.AST]) -> _Flows:
    """Map each function to the names passed to it, and `.x` to those stored in x's attributes."""
    flows: _Flows = defaultdict(set)
    for node in nodes:
        match node:
            case ast.Call(args=args, keywords=keywords):
                flows[callee(node)] |= names_in(*args, *keywords)
            case ast.Assign(targets=[ast.Attribute(value=ast.Name(id=owner))], value=value):
                flows[f".{owner}"] |= names_in(value)
    return flows
