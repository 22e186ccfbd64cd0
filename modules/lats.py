"""Language Agent Tree Search (Zhou et al., arXiv 2310.04406)."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import dspy

from stratagem.runtime.authoring.judging import Evaluator
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.authoring.tree import Tree
from stratagem.runtime.authoring.worked import Worked, as_worked
from stratagem.runtime.budget.budget import Budget
from stratagem.runtime.common.calling import Hook
from stratagem.runtime.common.errors import InputError, ReplyError, check_count, check_number
from stratagem.runtime.common.record import FINISHED, Node, ToolStep, TreeRecord, Verdict
from stratagem.runtime.common.task import SignatureLike
from stratagem.runtime.common.text import fields_text, fold, jsonable, observed, shorten, text_of
from stratagem.runtime.context.writes import call_key
from stratagem.runtime.run.role import Role
from stratagem.runtime.run.run import Run
from stratagem.runtime.tools.toolbox import Toolbox
from stratagem.signatures.lats import TOP_SCORE, Judge, Value, think
from stratagem.signatures.react import AnswerFromFindings, Thought, act
from stratagem.signatures.reflexion import Reflect
from stratagem.signatures.turns import ToolCall, Turn, answer_of, answer_type

_LAST_TURN = "The next turn is your last, so answer in it."
_LONGEST_IN_A_LESSON = 200


class LATS(Pattern, name="lats"):
    """A Monte Carlo search over an agent's steps, which learns from the attempts that fail.

    It ends at the first answer that passes. Otherwise it returns the best answer, or answers from
    the most promising steps, with the stop reason `exhausted`, `rollout_limit`, `bad_reply`, or
    that of the budget.

    Args:
        tools: Without any, it searches over thoughts.
        demos: `Worked` examples, or earlier runs.
        evaluator: `evaluator(inputs, prediction)`. Without one, the model judges.
        threshold: The evaluator's passing score. A reward is a score's share of it.
        samples: Actions sampled at each node.
        max_rollouts: The most times that the search starts from the root.
        max_depth: The most steps in one attempt, the answer included.
        max_lessons: How many of the latest lessons are shown.
        exploration: The weight w of UCT's bonus for nodes that have seldom been visited.
        score_weight: The weight λ of the model's score in a value. The rest is self-consistency.
        revise: Whether a failed answer can be expanded. Without tools, every action is then a
            whole answer, as in the paper's programming tasks.
        snapshot: Returns the state of the world. Tools with side effects need it, and `restore`.
        restore: Takes such a state and puts the world back in it.
    """

    search_settings = ({"samples": 2, "max_rollouts": 2, "max_depth": 4},)

    def __init__(
        self,
        signature: SignatureLike,
        *,
        tools: Iterable[Any] = (),
        demos: Iterable[Any] = (),
        evaluator: Callable[..., Any] | None = None,
        threshold: float = 1.0,
        samples: int = 3,
        max_rollouts: int = 5,
        max_depth: int = 6,
        max_lessons: int = 3,
        exploration: float = 1.0,
        score_weight: float = 0.5,
        revise: bool = False,
        snapshot: Callable[[], Any] | None = None,
        restore: Callable[[Any], Any] | None = None,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(signature, budget=budget)
        check_count("samples", samples)
        check_count("max_rollouts", max_rollouts)
        check_count("max_depth", max_depth)
        check_count("max_lessons", max_lessons, least=0)
        check_number("exploration", exploration, least=0)
        check_number("score_weight", score_weight, least=0, most=1)
        self.tools = Toolbox(tools)
        if (snapshot is None) != (restore is None):
            raise InputError("snapshot and restore go together. Pass both.")
        if snapshot is None and (writers := [t.name for t in self.tools if t.side_effects]):
            raise InputError(
                f"Branches that LATS abandons would really call {', '.join(writers)}. "
                "Pass snapshot= and restore=, or use read-only tools."
            )
        self.samples = samples
        self.max_rollouts = max_rollouts
        self.max_depth = max_depth
        self.max_lessons = max_lessons
        self.exploration = exploration
        self.score_weight = score_weight
        self.revise = revise
        self.evaluator = None if evaluator is None else Evaluator(evaluator, threshold)
        self.snapshot = None if snapshot is None else Hook("snapshot", snapshot)
        self.restore = None if restore is None else Hook("restore", restore)

        task, answer = self.signature, answer_type(self.signature)
        self._in_steps = bool(self.tools) or not revise
        if self.tools:
            self.act = Role(task, act(self.tools.call_type, answer, must_think=True))
        else:
            self.act = Role(task, think(answer, in_steps=self._in_steps))
        self.value = Role(task, Value, reviews=True)
        self.judge = None if self.evaluator else Role(task, Judge, reviews=True)
        self.reflector = Role(task, Reflect, reviews=True)
        self.conclude = Role(task, AnswerFromFindings, answers=True)
        self.add_demos(as_worked(demos))

    async def solve(self, run: Run) -> dspy.Prediction:
        search = _Search(self, run, await self.snapshot() if self.snapshot else None)
        try:
            async with run.reserve(calls=int(self._in_steps), findings=search.root.children):
                await search.roll_out()
            if run.best is None:
                await search.conclude(search.best_node())
            return run.best
        finally:
            end = search.root if run.best is None else search.best_node()
            run.record(TreeRecord(role="tree", root=_as_record(search.root, end.path)))
            if self.restore:  # Leave the world as the answer left it, or else as it was found.
                await self.restore(end.content.world)

    def demos_from(self, worked: Worked) -> Iterator[tuple[dspy.Predict, dspy.Example]]:
        worked.check(self.signature, self.tools, complete=True)
        last = {"thought": "The results give the answer.", "action": worked.outputs}
        yield self.act, self.act.demo(worked.inputs, history=worked.turns(blank=""), **last)
        yield self.conclude, self.conclude.demo(worked.fields, findings=worked.findings)


@dataclass
class _Step:
    """What a node holds: one turn of an attempt, and what came of it."""

    reply: dspy.Prediction = field(default_factory=dspy.Prediction)
    samples: int = 1
    world: Any = None
    calls: list[ToolStep] = field(default_factory=list)
    answer: dspy.Prediction | None = None
    verdict: Verdict | None = None
    score: float | None = None
    scoring: list[dspy.Prediction] = field(default_factory=list)

    @property
    def asks_for(self) -> list[ToolCall]:
        return action if isinstance(action := self.reply.get("action"), list) else []

    @property
    def action(self) -> str:
        done = self.asks_for if self.answer is None else [f"Answer: {fields_text(self.answer)}"]
        return " ".join([self.reply.get("thought", ""), *map(str, done)]).strip()

    @property
    def response(self) -> str:
        if self.verdict:
            return f"That answer did not pass. {self.verdict.feedback}".strip()
        return observed([call.observation for call in self.calls]) if self.calls else "Go on."

    def __str__(self) -> str:
        return f"{self.action}\n{self.response}" if self.calls else self.action


class _Search:
    """The state of one call."""

    def __init__(self, lats: LATS, run: Run, world: Any) -> None:
        self.root = Tree(_Step(world=world))
        self._lats = lats
        self._run = run
        self._lessons: list[str] = []
        self._reflections: list[dspy.Prediction] = []
        self._answered: list[Tree[_Step]] = []

    async def roll_out(self) -> None:
        lats, run = self._lats, self._run
        for left in range(lats.max_rollouts - 1, -1, -1):
            with run.noting(lessons=self._lessons):
                end = await self._simulate(self.root.select(lats.exploration))
                verdict = end.content.verdict
                end.back_up(self._reward(verdict))
                if verdict and verdict.passed:
                    return
                if self.root.exhausted:
                    break
                if left and lats.max_lessons and (verdict or end.content.answer is None):
                    await self._reflect(end)
        if run.stop_reason == FINISHED:
            run.stop_reason = "exhausted" if self.root.exhausted else "rollout_limit"

    async def _simulate(self, node: Tree[_Step]) -> Tree[_Step]:
        """Expand the node, and then its best child, until an answer or the depth limit."""
        while True:
            await self._expand(node)
            node = max(node.children, key=_promise)
            if node.closed or node.content.answer is not None:
                return node

    async def _expand(self, parent: Tree[_Step]) -> None:
        lats, run = self._lats, self._run
        depth = len(parent.path) + 1
        history = [
            Turn(
                reply=jsonable(node.content.reply),
                response=node.content.response + f"\n{_LAST_TURN}" * (at == lats.max_depth - 1),
            )
            for at, node in enumerate(parent.path, 1)
        ]
        replies = await run.sample(lats.act, lats.samples, history=run.fitted(history))
        alike = defaultdict(list)
        for reply in replies:
            alike[_identity(reply)].append(reply)
        children = [Tree(_Step(same[0], len(same)), parent) for same in alike.values()]
        for child in children:
            if isinstance(action := child.content.reply.action, dict):
                child.content.answer = answer_of(lats.signature, action)
                self._answered.append(child)
                self._offer(child)
            child.content.world = parent.content.world
            child.value = (1 - lats.score_weight) * child.content.samples / len(replies)
            child.closed = depth == lats.max_depth or (
                child.content.answer is not None and not lats.revise
            )
        parent.children += children

        if lats.snapshot and lats.restore:  # There is one world, so the children take turns in it.
            for child in children:
                await lats.restore(parent.content.world)
                with run.branch(restored=True):
                    await self._act(child)
                child.content.world = await lats.snapshot()
        else:
            await run.gather(*map(self._act, children))
        if not any(_has_passed(child) for child in children):
            await run.gather(*(self._estimate(c) for c in children if c.content.answer is None))

    async def _act(self, node: Tree[_Step]) -> None:
        """Make the step's calls, or have its answer judged."""
        lats, run, step = self._lats, self._run, node.content
        if step.answer is not None:
            with suppress(ReplyError):  # It stays unjudged, and the search goes on.
                step.verdict = await self._judge(node, step.answer)
                step.score, node.value = step.verdict.score, self._reward(step.verdict)
                self._offer(node)
        elif step.asks_for:
            thought = Thought(text=step.reply.thought, calls=step.asks_for)
            with run.branch():
                step.calls = await lats.tools.call_all(run, thought)

    async def _estimate(self, node: Tree[_Step]) -> None:
        if self._lats.score_weight:
            with suppress(ReplyError):  # It then has its self-consistency alone.
                node.content.score = (await self._score(self._lats.value, node)).score / TOP_SCORE
                node.value += self._lats.score_weight * node.content.score

    async def _judge(self, node: Tree[_Step], answer: dspy.Prediction) -> Verdict:
        if self._lats.evaluator:
            return await self._lats.evaluator.judge(self._run, answer)
        reply = await self._score(self._lats.judge, node)
        score, passed = reply.score / TOP_SCORE, reply.right
        verdict = Verdict(role="judge", score=score, passed=passed, feedback=reply.assessment)
        self._run.record(verdict)
        return verdict

    async def _score(self, role: dspy.Module, node: Tree[_Step]) -> dspy.Prediction:
        with self._run.branch():
            reply = await self._run.ask(role, steps=self._run.fitted(_steps(node)))
        node.content.scoring.append(reply)
        return reply

    async def _reflect(self, end: Tree[_Step]) -> None:
        run, steps = self._run, _steps(end)
        said = end.content.response if end.content.verdict else "It ran out of steps."
        with run.branch():
            reply = await run.ask(self._lats.reflector, attempt=run.fitted(steps), verdict=said)
        self._reflections.append(reply)
        told = " → ".join(shorten(" ".join(step.split()), _LONGEST_IN_A_LESSON) for step in steps)
        lesson = f"This attempt failed: {told}\n{reply.reflection}"
        self._lessons = [*self._lessons, lesson][-self._lats.max_lessons :]

    def _offer(self, node: Tree[_Step]) -> None:
        """The answer's request holds its whole attempt, so it is the actor's only demo."""
        run, step = self._run, node.content
        scoring = [reply for above in node.path for reply in above.content.scoring]
        rank = (step.verdict.passed, step.verdict.score, step.samples) if step.verdict else ()
        with run.branch():
            run.keep(*self._reflections, step.reply, *scoring)
            run.offer(step.answer, rank, step.verdict)

    def _reward(self, verdict: Verdict | None) -> float:
        if verdict is None or verdict.passed:
            return float(verdict is not None)
        top = self._lats.evaluator.threshold if self._lats.evaluator else 1
        return min(max(verdict.score / top, 0), 1) if top > 0 else 0.0

    def best_node(self) -> Tree[_Step]:
        """That of the best answer, or else the end of the most promising steps."""
        for node in self._answered:
            if node.content.answer is self._run.best:
                return node
        node = self.root
        while taken := [c for c in node.children if c.content.calls or not c.content.asks_for]:
            node = max(taken, key=lambda child: child.value)
        return node

    async def conclude(self, node: Tree[_Step]) -> None:
        run = self._run
        answer = await run.ask(self._lats.conclude, findings=run.fitted(_steps(node)))
        run.offer(answer)
        if self._lats.evaluator:
            if self._lats.restore:
                await self._lats.restore(node.content.world)
            verdict = await self._lats.evaluator.judge(run, answer)
            run.offer(answer, verdict.score, verdict)


def _identity(reply: dspy.Prediction) -> str:
    """The same for samples that do the same. Where they only think, the thought is the deed."""
    calls: list[ToolCall] | dict[str, Any] | str = reply.action
    if isinstance(calls, list):
        return "calls " + " ".join(call_key(call.tool, call.args) for call in calls)
    return (
        f"thought {fold(reply.thought)}" if isinstance(calls, str) else f"answer {text_of(calls)}"
    )


def _has_passed(node: Tree[_Step]) -> bool:
    return bool(node.content.verdict and node.content.verdict.passed)


def _promise(node: Tree[_Step]) -> tuple[bool, bool, float]:
    """A passing answer first, and then steps that may still lead to one."""
    return _has_passed(node), not node.closed, node.value


def _steps(node: Tree[_Step]) -> list[str]:
    return [str(above.content) for above in node.path]


def _as_record(node: Tree[_Step], chosen: list[Tree[_Step]]) -> Node:
    step = node.content
    return Node(
        action=step.action,
        calls=tuple(step.calls),
        samples=step.samples,
        score=step.score,
        value=node.value,
        visits=node.visits,
        chosen=node.parent is None or node in chosen,
        children=[_as_record(child, chosen) for child in node.children],
    )
