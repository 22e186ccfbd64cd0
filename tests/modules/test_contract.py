"""Every built-in pattern passes the contract suite."""

import stratagem as sg
from stratagem.testing import PatternContract


class BuiltIn(PatternContract):
    def make(self, signature, **options):
        return self.pattern(signature, **options)


class TestZeroShot(BuiltIn):
    pattern = sg.ZeroShot


class TestFewShot(BuiltIn):
    pattern = sg.FewShot


class TestChainOfThought(BuiltIn):
    pattern = sg.ChainOfThought


def test_no_pattern_escapes_the_contract():
    public = [getattr(sg, name) for name in sg.__all__]
    patterns = {item for item in public if getattr(item, "pattern_name", None)}
    assert patterns == {suite.pattern for suite in BuiltIn.__subclasses__()}
