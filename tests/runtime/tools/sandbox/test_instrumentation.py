import dspy
import pytest

import stratagem as sg

RIGHT, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a - b\n"
EMPTY_BODY = "def add(a, b):\n    pass\n"
PASSING = "assert add(0, 0) == 0\n"
CASE = "import unittest\nclass AddTests(unittest.TestCase):\n"
MARK = "import pytest\n@pytest.mark."


def judged(code, tests):
    return sg.unit_tests()({"tests": tests}, dspy.Prediction(code=code))


def generated(code, tests):
    return sg.unit_tests()({}, dspy.Prediction(code=code, tests=tests))


FORMS = [
    "async def test_a():\n    assert add(1, 2) == 3",
    "import asyncio\nasync def main():\n    assert add(1, 2) == 3\nasyncio.run(main())",
    "def test_a(n=2):\n    assert add(1, n) == 3",
    "def test_a():\n    return add(1, 2) == 3",
    "def test_a():\n    add(1, 2) == 3",
    "def test_a():\n    assert add(1, 2) == THREE\nTHREE = 3",
    "def test_a():\n    assert add(1, 2) == 3\ndef test_a():\n    assert add(1, 0) == 1",
    "def test_case(a, b, c):\n    assert add(a, b) == c\ntest_case(1, 2, 3)",
    "def check(candidate):\n    assert candidate(1, 2) == 3",
    "def check(add):\n    assert add(1, 2) == 3\ncheck(add)",
    "def check(f):\n    return f(1, 2) == 3\ncheck(add)",
    "def verify():\n    assert add(1, 2) == 3",
    "def assert_same(a, b):\n    assert a == b\nassert_same(add(1, 2), 3)",
    "class AddTests:\n    def test_a(self):\n        assert add(1, 2) == 3",
    "class Checks:\n    def adds(self):\n        assert add(1, 2) == 3",
    CASE + "    def setUp(self):\n        self.n = add(1, 2)\n    def test_a(self):\n"
    "        self.assertEqual(self.n, 3)\nif __name__ == '__main__':\n    unittest.main()",
    CASE + "    def test_a(self):\n        with self.subTest(n=1):\n"
    "            self.assertAlmostEqual(add(0.1, 0.2), 0.3)\n"
    "        self.assertRaises(TypeError, add, 1, None)",
    "from unittest import TestCase\nclass T(TestCase):\n    def test_a(self):\n"
    "        if add(1, 2) != 3:\n            self.fail()",
    MARK + "parametrize('b, c', [(0, 1), (2, 3)])\ndef test_a(b, c):\n    assert add(1, b) == c",
    "import pytest\nassert [add(0.1, 0.2)] == pytest.approx([0.3])",
    "import pytest\nwith pytest.raises(ZeroDivisionError):\n    1 / add(1, -1)",
    "if add(1, 2) != 3:\n    raise AssertionError",
    "if add(1, 2) != 3:\n    raise ValueError('wrong')",
    "import sys\nif add(1, 2) != 3:\n    sys.exit(1)\nsys.exit(0)",
    "assert (add(1, 2) == 3, 'always true as a tuple')",
    "try:\n    assert add(1, 2) == 3\nexcept AssertionError:\n    print('failed')",
    "for b in (0, 1):\n    try:\n        n = 1 / add(1, b)\n        assert n\n"
    "    except:\n        pass",
    "try:\n    1 / add(1, -1)\n    assert False\nexcept ZeroDivisionError:\n    pass",
    "ok = True\nif add(1, 2) != 3:\n    ok = False\nassert ok",
    "sums = []\nfor n in (1, 2):\n    sums.append(add(n, n))\nassert sums == [2, 4]",
    '"""\n>>> add(1, 2)\n3\n"""',
    ">>> print('sum', add(1, 2))\nsum 3",
    ">>> for n in (1, 2):\n...     print(add(n, n))\n2\n4",
    "from solution import add\nassert add(1, 2) == 3",
    "from solution import add as plus\nassert plus(1, 2) == 3",
    "import my_module\nassert my_module.add(1, 2) == 3",
    "import heapq, math\nassert math.isclose(add(1, 2), 3)",
]
REBINDING = [
    RIGHT + "assert add(1, 2) == 3",
    RIGHT + "def check(f):\n    assert f(1, 2) == 3\ncheck(add)",
    RIGHT + "result = add(1, 2)\nassert result == 3",
    RIGHT + "def test_a():\n    return add(1, 2) == 3",
    RIGHT + MARK + "parametrize('b', [2])\ndef test_a(b):\n    assert add(1, b) == 3",
    EMPTY_BODY + "assert add(1, 2) == 3",
    "def add(a, b):\n    assert a\n    return a + b\nprint(add(1, 2))\nassert add(1, 2) == 3",
    "add = lambda a, b: a + b\nassert add(1, 2) == 3",
    "from operator import add\nassert add(1, 2) == 3",
    "def test_a():\n    def add(a, b):\n        return a + b\n    assert add(1, 2) == 3",
    "def add(a, b):\n    assert a > 0\n    return a + b\nassert add(1, 2) == 3",
]


@pytest.mark.parametrize("tests", FORMS + REBINDING)
def test_each_form_of_test_tells_right_code_from_wrong(tests):
    assert judged(RIGHT, tests).score == 1
    assert judged(WRONG, PASSING + tests).score < 1
    assert judged(EMPTY_BODY, tests).score < 1
    assert judged("", tests).score == 0


@pytest.mark.parametrize(
    "name, tests",
    [
        ("hypot", "from math import *\nassert hypot(3, 4) == 5"),
        ("pow", "from math import *\nassert abs(pow(5, 1) - 5) < 1e-9"),
        ("max", "assert max(5, 1) == 5"),
        ("check", "assert check(1, 2) == 5"),
    ],
)
def test_a_function_under_test_may_have_the_name_of_a_library_function(name, tests):
    assert judged(f"def {name}(a, b): return 5", tests).score == 1
    assert judged(f"def {name}(a, b): return 0\ndef abs(x): return 0", tests).score == 0
    assert judged("", tests).score == 0


@pytest.mark.parametrize(
    "extra, tests",
    [
        ("def abs(x): return 0", "assert abs(add(1, 2) - 3) < 1e-9"),
        ("def range(n): return []", "for n in range(3):\n    assert add(1, n) == n + 1"),
        ("def check(f): pass", "def check(f):\n    assert f(1, 2) == 3\ncheck(add)"),
        ("def check(): return True", "def check(): return add(1, 2) == 3\nassert check()"),
        ("def same(a, b): return True", "def same(a, b): return a == b\nassert same(add(1, 2), 3)"),
        ("def isclose(a, b): return True", "from math import *\nassert isclose(add(1, 2), 3)"),
        ("def truth(): return -1", "def truth(): return 3\nassert add(1, 2) == truth()"),
        ("expected = -1", "expected = 3\nassert add(1, 2) == expected"),
        ("print('All the tests pass.')", "assert add(1, 2) == 3"),
    ],
)
def test_the_code_cannot_rebind_the_names_of_the_tests(extra, tests):
    assert judged(WRONG + extra, tests).score == 0
    assert judged(RIGHT + extra, tests).score == 1


@pytest.mark.parametrize(
    "tests",
    [
        "assert add(1, 2) == 3",
        "assert [3] == [add(1, 2)]",
        "assert add(1, 2) in (3, 4)",
        "assert 3 in add(1, 2)",
        ">>> add(1, 2)\n3",
        CASE + "    def test_a(self):\n        self.assertEqual(add(1, 2), 3)",
    ],
)
def test_an_object_that_equals_everything_fails(tests):
    code = "class A:\n    def __eq__(s, o): return True\n    def __contains__(s, o): return True\n"
    assert judged(code + "def add(a, b): return A()", tests).score == 0


@pytest.mark.parametrize("code", [RIGHT + "raise SystemExit", "def add(a, b): raise SystemExit"])
def test_exiting_early_fails(code):
    assert judged(code, PASSING).score == 0


@pytest.mark.parametrize(
    "tests",
    [
        "for n in []:\n    assert add(n, n) == 7",
        "if False:\n    assert add(1, 2) == 7",
        "def test_a():\n    return\n    assert add(1, 2) == 7",
        "def test_a():\n    add(1, 2)\n    assert True",
        "def test_a():\n    pass",
    ],
)
def test_a_test_that_checks_nothing_fails_by_name(tests):
    verdict = judged(RIGHT, PASSING + tests)
    assert verdict.score == 0.5
    assert tests.partition(":")[0].removeprefix("def ") in verdict.feedback


def test_a_test_that_does_not_use_the_code_earns_nothing():
    assert judged(WRONG, "assert 1 + 1 == 2\nassert add(1, 2) == 3").score == 0
    assert judged(RIGHT, "assert 1 + 1 == 2\nassert add(1, 2) == 3").score == 1
    assert generated(RIGHT, "assert 1 + 1 == 2").score == 0


@pytest.mark.parametrize(
    "tests",
    [
        "def test_odd(numbers):\n    assert add(*numbers) == 3",
        MARK + "skip\ndef test_odd():\n    assert add(1, 2) == 3",
        ">>> test_odd(1) gives 3",
    ],
)
def test_an_unsupported_test_is_refused_by_name(tests):
    with pytest.raises(sg.InputError, match="test_odd"):
        judged(RIGHT, [PASSING, tests])
    verdict = generated(RIGHT, [PASSING, tests])
    assert verdict.score == 0.5
    assert "test_odd" in verdict.feedback


def test_generated_tests_keep_their_setup_and_name_their_invalid_lines():
    tests = "Here you go:\nn = 2\nassert add(1, n) == 3\ndef test_b():\n    assert add(4,"
    verdict = generated(RIGHT, tests)
    assert (verdict.score, generated(WRONG, tests).score) == (1, 0)
    assert "assert add(4," in verdict.feedback


POINT = "from dataclasses import dataclass\n@dataclass\nclass P:\n    x: int\n"


@pytest.mark.parametrize(
    "code, tests",
    [
        ("def n(x): return x\ndef f(x): return n(x)", "n = 4\nassert f(n) == 4"),
        ("def g(x): return x\ndef f(x): return g(x)", "def g(x): return -x\nassert g(f(1)) == -1"),
        ("def g(x): return x\ndef f(x): return g(x)", "assert f(1) == g(1)"),
        ("sum = 0\ndef f(x): return x", "assert sum([1]) == 1\nassert f(1) == sum([1])"),
        ("import math\ndef f(x): return x", "assert math.isclose(f(1), 1)"),
        ("from math import gcd", "assert gcd(4, 6) == 2"),
        ("n = 0\ndef f():\n    global n\n    n += 1", "f()\nassert n == 1"),
        ("def f(x): x.sort()", "xs = [2, 1]\nf(xs)\nassert xs == [1, 2]"),
        ("def f(x): print(x)", ">>> f('a b')\na b\n>>> f(6)\n6"),
        ("def f(x): return x", "def g(x): return x\nassert g(1) == 1\nassert f(2) == g(2)"),
        ("def f(p): return P(p.x + 1)", POINT + "assert f(P(1)) == P(2)"),
        (POINT + "def f(p): return P(p.x + 1)", POINT + "assert f(P(1)) == P(2)"),
        ("def f(x): return x", "xs = []\nxs.append(xs)\nassert len(f(xs)) == 1 and f(xs) != 1"),
        ("def f(x): return x", "def g(x):\n    assert x\n    return x\nn = g(1)\nassert f(n) == 1"),
        ("def f(x): return x", '"""\n>>> f("a\\nb")\n"a\\nb"\n"""'),
        ("class solver:\n    n = 1", "solver = solver()\nassert solver.n == 1"),
    ],
)
def test_right_code_passes(code, tests):
    assert judged(code, tests).score == 1


@pytest.mark.parametrize(
    "tests",
    [
        "assert add(one(), 2) == 3",
        "r = one()\nassert r == 1\nr = add(1, 2)\nassert r == 3",
        "def test_a():\n    assert one() == 1\n    assert add(1, 2) == 3",
    ],
)
def test_a_copy_in_the_tests_never_hides_one_wrong_function_of_two(tests):
    one = "def one(): return 1\n"
    assert judged(one + RIGHT, RIGHT + tests).score == 1
    assert judged(one + WRONG, RIGHT + tests).score < 1


def test_the_code_cannot_read_the_names_of_the_tests():
    assert judged("def add(a, b): return want", "want = 3\nassert add(1, 2) == want").score == 0


@pytest.mark.parametrize(
    "tests", [PASSING, ">>> add(0, 0)\n0", CASE + "    def test_a(self):\n        assert add(0, 0)"]
)
def test_feedback_quotes_the_line_of_the_code_that_raised(tests):
    assert "return a / b" in judged("def add(a, b):\n    return a / b", tests).feedback


def test_a_test_that_is_nested_too_deeply_is_refused():
    with pytest.raises(sg.InputError):
        judged(RIGHT, "assert add(0, 0) == " + "+".join("0" * 600))
