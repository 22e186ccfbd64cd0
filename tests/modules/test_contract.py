"""Every built-in pattern passes the contract suite."""

import pytest

import stratagem as sg
from stratagem.testing import PatternContract
from support.agents import add, call, step


class BuiltIn(PatternContract):
    def make(self, signature, **options):
        return self.pattern(signature, **options)


class TestZeroShot(BuiltIn):
    pattern = sg.ZeroShot


class TestFewShot(BuiltIn):
    pattern = sg.FewShot


class TestChainOfThought(BuiltIn):
    pattern = sg.ChainOfThought


class TestPlanAndSolve(BuiltIn):
    pattern = sg.PlanAndSolve


class TestSelfConsistency(BuiltIn):
    pattern = sg.SelfConsistency


class TestClassifier(BuiltIn):
    pattern = sg.Classifier

    def test_takes_any_types_and_keeps_chinese(self):
        """It is for one output of labels, and says so."""
        with pytest.raises(sg.InputError, match="Use FewShot"):
            super().test_takes_any_types_and_keeps_chinese()


class TestCascade(BuiltIn):
    pattern = sg.Cascade

    def make(self, signature, **options):
        cheap = sg.SelfConsistency(signature, samples=1)
        return sg.Cascade(cheap, then=sg.ZeroShot(signature), threshold=1.01, **options)


class TestRAG(BuiltIn):
    pattern = sg.RAG

    def make(self, signature, **options):
        return sg.RAG(signature, **self.supplies(), **options)

    def supplies(self):
        return {"documents": ["The question has an answer.", "A sum is a number."]}


class WithTools(BuiltIn):
    """The model uses a tool once, and then answers."""

    def make(self, signature, **options):
        return self.pattern(signature, **self.supplies(), **options)

    def supplies(self):
        return {"tools": [add]}

    def reply(self, request):
        reply = request.valid_reply()
        last = request.outputs[-1]
        if last.endswith("action") and not request.last.startswith("Result"):
            reply[last] = [call("add", a=1, b=2)]
        elif last.endswith("plan") and reply[last] == []:
            in_words = self.pattern is sg.PlanAndExecute
            reply[last] = ["Add."] if in_words else [step(1, "add", a=1, b=2)]
        return reply


class TestReAct(WithTools):
    pattern = sg.ReAct


class TestPlanAndExecute(WithTools):
    pattern = sg.PlanAndExecute


class TestReWOO(WithTools):
    pattern = sg.ReWOO


class TestLLMCompiler(WithTools):
    pattern = sg.LLMCompiler


def passes(inputs, prediction):
    return True


def is_satisfied(request):
    reply = request.valid_reply()
    for name, value in reply.items():
        if name.endswith("checks") and isinstance(value, dict):
            reply[name] = {key: {"comment": "Fine.", "met": True} for key in value}
        elif name.endswith("right") and value is False:
            reply[name] = True
    return reply


class TestSelfRefine(BuiltIn):
    pattern = sg.SelfRefine
    reply = staticmethod(is_satisfied)


class TestBasicReflectionWithAllAids(TestSelfRefine):
    def make(self, signature, **options):
        aids = {"solve_first": True, "fixed_rounds": True, "max_rounds": 1}
        return sg.SelfRefine(signature, **aids, **self.supplies(), **options)

    def supplies(self):
        return {"tools": [add]}


class TestReflexion(WithTools):
    pattern = sg.Reflexion

    def supplies(self):
        return {"tools": [add], "evaluator": passes}


class TestLATS(WithTools):
    pattern = sg.LATS

    def supplies(self):
        return {"tools": [add], "evaluator": passes}


class TestLATSOverThoughts(BuiltIn):
    pattern = sg.LATS
    reply = staticmethod(is_satisfied)


class TestSelfDiscover(BuiltIn):
    pattern = sg.SelfDiscover


class TestSelfDiscoverPerInput(TestSelfDiscover):
    def make(self, signature, **options):
        return sg.SelfDiscover(signature, per_input=True, **options)


class TestCodeAct(PatternContract):
    pattern = sg.CodeAct

    def make(self, signature, **options):
        return sg.CodeAct(signature, tools=[add], **options)

    def supplies(self):
        return {"tools": [add]}

    def reply(self, call):
        if "fenced block" not in call.messages[0].text:
            return call.valid_reply()
        if not call.last.startswith("Output"):
            return "```python\nprint(add(1, 2))\n```"
        declared = call.messages[0].text.partition("\nfinal_answer(")[2]
        answer = '"mine"' if '"mine"' in declared else "0"
        answer = '[{"name": "a", "size": "小"}], False' if "goods" in declared else answer
        return f"```python\nfinal_answer({answer})\n```"


def test_no_pattern_escapes_the_contract():
    public = [getattr(sg, name) for name in sg.__all__]
    patterns = {item for item in public if getattr(item, "pattern_name", None)}
    assert patterns == {suite.pattern for name, suite in globals().items() if name[:4] == "Test"}
