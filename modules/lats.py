"""Language Agent Tree Search (Zhou et al., arXiv 2310.04406)."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import dspy

from stratagem.authoring import (
    ApprovalNeeded,
    Attempt,
    Attempts,
    Budget,
    Evaluator,
    Hook,
    InputError,
    Pattern,
    ReplyError,
    Role,
    Run,
    SignatureLike,
    StopReason,
    Task,
    Toolbox,
    Tree,
    TreeRecord,
    Verdict,
    Worked,
    check_count,
    check_number,
    readable,
)
from stratagem.modules.lats_steps import (
    SearchNode,
    SearchStep,
    as_record,
    distinct_steps,
    trajectory,
)
from stratagem.signatures.lats import TOP_SCORE, Judge, Value, WriteCode, think
from stratagem.signatures.react import AnswerFromFindings, Thought, act
from stratagem.signatures.reflexion import Reflect
from stratagem.signatures.turns import Turn, answer_of, answer_type

logger = logging.getLogger(__name__)

_LAST_TURN = "The next turn is your last, so answer in it."
MAX_LESSON_STEP_LENGTH = 200


class LATS(Pattern, name="lats"):
    """A Monte Carlo search over an agent's steps, which learns from the attempts that fail.

    It ends at the first answer that passes. Otherwise it returns the best answer, or answers from
    the most promising steps, with the stop reason `exhausted`, `rollout_limit`, `bad_reply`, or
    that of the budget.

    Args:
        tools: Without any, it searches over thoughts. Without `snapshot`, a step that calls an
            undeclared tool is taken only if it is the most sampled, and is never backtracked.
        demos: `Worked` examples, or earlier runs.
        evaluator: `evaluator(inputs, prediction)`. Without one, the model judges.
        threshold: The evaluator's passing score. A reward is a score's share of it.
        samples: Actions sampled at each node.
        max_rollouts: The maximum number of rollouts from the root.
        max_depth: The maximum number of steps in one attempt, including the answer.
        max_lessons: How many of the latest lessons are shown.
        exploration: The weight w of UCT's bonus for nodes that have seldom been visited.
        score_weight: The weight λ of the model's score in a value. The rest is self-consistency.
        revise: Whether a failed answer can be expanded. Without tools, every action is then a
            whole answer, as in the paper's programming tasks.
        snapshot: Returns the environment's state. Tools with side effects need it, and `restore`.
        restore: Takes such a state and resets the environment to it.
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
        judge = None if evaluator is None else Evaluator(evaluator, threshold)
        super().__init__(judge.task_for(signature) if judge else signature, budget=budget)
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
        if snapshot is None and (undeclared := [t.name for t in self.tools if not t.read_only]):
            logger.warning(
                "LATS will not try alternatives to a call to %s, which may have side effects. "
                "Declare read-only tools with @stratagem.read_only.",
                ", ".join(undeclared),
            )
        self.samples = samples
        self.max_rollouts = max_rollouts
        self.max_depth = max_depth
        self.max_lessons = max_lessons
        self.exploration = exploration
        self.score_weight = score_weight
        self.revise = revise
        self.evaluator = judge
        self.snapshot = None if snapshot is None else Hook("snapshot", snapshot)
        self.restore = None if restore is None else Hook("restore", restore, gives_result=False)

        task, answer = self.signature, answer_type(self.signature)
        self._in_steps = bool(self.tools) or not revise
        self._writes_code = not self._in_steps and Task(task).is_fenced_code
        if self.tools:
            self.act = Role(task, act(self.tools.call_type, answer, must_think=True))
        elif self._writes_code:  # An action would hold it in a JSON string.
            self.act = Role(task, WriteCode, answers=True)
        else:
            self.act = Role(task, think(answer, in_steps=self._in_steps))
        self.value = Role(task, Value, reviews=True)
        self.judge = None if self.evaluator else Role(task, Judge, reviews=True)
        self.reflector = Role(task, Reflect, reviews=True)
        self.conclude = Role(task, AnswerFromFindings, answers=True)
        self.add_demos(demos)

    async def solve(self, run: Run) -> dspy.Prediction:
        async with _Search(self, run) as search:
            root = search.root
            # Reserve a call to answer from the best steps, unless every step is an answer.
            async with run.reserve(calls=1 if self._in_steps else 0, findings=root.children):
                for rollouts_left in range(self.max_rollouts - 1, -1, -1):
                    with run.noting(lessons=search.lessons):
                        leaf = root.select(self.exploration)
                        await search.expand(leaf)
                        await search.evaluate(leaf.children)
                        end = await search.simulate(leaf)
                        end.back_up(search.reward(end))
                        if end.content.passed:
                            return search.attempts.best()
                        if root.exhausted:
                            break
                        if rollouts_left:
                            await search.reflect(end)
                search.attempts.stop(
                    StopReason.EXHAUSTED if root.exhausted else StopReason.ROLLOUT_LIMIT
                )
            if run.best is None:
                await search.conclude()
            return search.attempts.best()

    def demos_from(self, worked: Worked) -> Iterator[tuple[dspy.Predict, dspy.Example]]:
        worked.check(self.signature, self.tools, complete=True)
        last = {"thought": "The results give the answer.", "action": worked.outputs}
        yield self.act, self.act.demo(worked.inputs, history=worked.turns(blank=""), **last)
        yield self.conclude, self.conclude.demo(worked.fields, findings=worked.findings)


class _Search:
    """The tree of one call, and the paper's operations on it.

    On exit, it records the tree and restores the environment of the returned answer.
    """

    def __init__(self, lats: LATS, run: Run) -> None:
        self.root = Tree(SearchStep())
        self.attempts = Attempts(run, lats.evaluator)
        self.lessons: list[str] = []
        self._lats = lats
        self._run = run
        self._reflections: list[dspy.Prediction] = []
        self._answered: list[SearchNode] = []

    async def __aenter__(self) -> Self:
        if self._lats.snapshot:
            self.root.content.environment = await self._lats.snapshot()
        return self

    async def __aexit__(self, _kind: object, error: object, _traceback: object) -> None:
        end = self.root if self._run.best is None else self._best_node()
        self._run.record(TreeRecord(role="tree", root=as_record(self.root, end.path)))
        if self._lats.restore and not isinstance(
            error, ApprovalNeeded
        ):  # A paused run resumes here.
            await self._lats.restore(end.content.environment)

    async def simulate(self, node: SearchNode) -> SearchNode:
        """Follow the best child of each expanded node, until an answer or the depth limit."""
        while True:
            node = max(node.children, key=_priority)
            if node.closed or node.content.attempt:
                return node
            await self.expand(node)
            await self.evaluate(node.children)

    async def expand(self, parent: SearchNode) -> None:
        """Sample actions, add a child for each distinct one, and execute it.

        A child's value is w * score + (1 - w) * self-consistency, where w is `score_weight`. It
        gets the second term here and the first in `evaluate`. A judged answer's is its reward.
        """
        lats, run = self._lats, self._run
        replies = await run.sample(lats.act, lats.samples, history=self._history(parent))
        for reply in replies if lats._writes_code else ():
            reply.action = run.outputs(reply)
        is_deepest = len(parent.path) + 1 == lats.max_depth
        for step in self._safe_to_try(parent, distinct_steps(replies)):
            step.environment = parent.content.environment
            self_consistency = step.samples / len(replies)
            child = parent.add(
                step,
                value=(1 - lats.score_weight) * self_consistency,
                closed=is_deepest or (step.is_answer and not lats.revise),
            )
            if step.is_answer:
                self._answered.append(child)
                with self._as_demos(child):
                    step.attempt = self.attempts.add(answer_of(lats.signature, step.reply.action))
        if lats.snapshot and lats.restore:  # The children share one environment, so run in turn.
            for child in parent.children:
                await lats.restore(parent.content.environment)
                with run.branch(restored=True):
                    await self._execute(child)
                child.content.environment = await lats.snapshot()
        else:
            await run.gather(*map(self._execute, parent.children))

    def _safe_to_try(self, parent: SearchNode, steps: list[SearchStep]) -> list[SearchStep]:
        """Return the steps that can be abandoned, or else the one that the search commits to."""
        lats = self._lats
        read_only = [step for step in steps if all(map(lats.tools.is_read_only, step.tool_calls))]
        if lats.snapshot or len(read_only) == len(steps):
            return steps
        likeliest = max(steps, key=lambda step: step.samples)
        if any(step is likeliest for step in read_only):
            return read_only
        others = [self.root]
        for node in others:
            node.closed |= node is not parent
            others += node.children
        return [likeliest]

    async def evaluate(self, children: list[SearchNode]) -> None:
        """Add the model's score to the value of each unfinished child, unless one has passed."""
        lats = self._lats

        async def add_score(node: SearchNode) -> None:
            if lats.score_weight:
                with suppress(ReplyError):  # It then has its self-consistency alone.
                    node.content.score = (await self._score(lats.value, node)).score / TOP_SCORE
                    node.value += lats.score_weight * node.content.score

        if not any(child.content.passed for child in children):
            await self._run.gather(*(add_score(c) for c in children if not c.content.is_answer))

    def reward(self, node: SearchNode) -> float:
        """Return 1 for a pass, and otherwise the score as a fraction of the passing score."""
        if node.content.passed:
            return 1.0
        verdict, evaluator = node.content.verdict, self._lats.evaluator
        passing = evaluator.threshold if evaluator else 1
        return min(max(verdict.score / passing, 0), 1) if verdict and passing > 0 else 0.0

    async def reflect(self, end: SearchNode) -> None:
        """Add a lesson from a failed rollout. An answer without a verdict gives none."""
        lats, run, step = self._lats, self._run, end.content
        if not lats.max_lessons or (step.is_answer and not step.verdict):
            return
        steps = trajectory(end)
        verdict = step.response if step.verdict else "It ran out of steps."
        with run.branch():
            reply = await run.ask(lats.reflector, attempt=run.fitted(steps), verdict=verdict)
        self._reflections.append(reply)
        told = " → ".join(
            readable(" ".join(each.split()), MAX_LESSON_STEP_LENGTH) for each in steps
        )
        lesson = f"This attempt failed: {told}\n{reply.reflection}"
        self.lessons = [*self.lessons, lesson][-lats.max_lessons :]

    async def conclude(self) -> None:
        """Answer from the most promising steps, when no branch has reached an answer."""
        lats, run, node = self._lats, self._run, self._best_node()
        answer = await run.ask(lats.conclude, findings=run.fitted(trajectory(node)))
        attempt = self.attempts.add(answer)
        if lats.evaluator and lats.restore:
            await lats.restore(node.content.environment)
        await self.attempts.judge(attempt)

    def _history(self, node: SearchNode) -> list[Turn]:
        turns = []
        for depth, above in enumerate(node.path, 1):
            response = above.content.response
            if depth == self._lats.max_depth - 1:
                response += f"\n{_LAST_TURN}"
            turns.append(self._run.turn(above.content.reply, response))
        return self._run.fitted(turns)

    async def _execute(self, node: SearchNode) -> None:
        """Make the step's tool calls, or have its answer judged."""
        run, step = self._run, node.content
        if step.attempt:
            with suppress(ReplyError):  # The search continues without a verdict.
                verdict = await self._judge(node, step.attempt)
                with self._as_demos(node):
                    self.attempts.rank(step.attempt, verdict, step.samples)
                step.score, node.value = verdict.score, self.reward(node)
        elif step.tool_calls:
            thought = Thought(text=step.reply.thought, calls=step.tool_calls)
            with run.branch():
                step.calls = await self._lats.tools.call_all(run, thought)

    async def _judge(self, node: SearchNode, attempt: Attempt) -> Verdict:
        if self._lats.evaluator:
            return await self._lats.evaluator.judge(self._run, attempt.answer)
        reply = await self._score(self._lats.judge, node)
        score, passed = reply.score / TOP_SCORE, reply.right
        verdict = Verdict(role="judge", score=score, passed=passed, feedback=reply.assessment)
        self._run.record(verdict)
        return verdict

    async def _score(self, role: dspy.Module, node: SearchNode) -> dspy.Prediction:
        with self._run.branch():
            reply = await self._run.ask(role, steps=self._run.fitted(trajectory(node)))
        node.content.scoring.append(reply)
        return reply

    @contextmanager
    def _as_demos(self, node: SearchNode) -> Iterator[None]:
        """Make this path's replies the demos, if the answer ranked in this block is returned.

        The answer's request holds its whole attempt, so it is the actor's only demo.
        """
        scoring = [reply for above in node.path for reply in above.content.scoring]
        with self._run.branch():
            self._run.keep(*self._reflections, node.content.reply, *scoring)
            yield

    def _best_node(self) -> SearchNode:
        """Return the best answer's node, or else the end of the most promising path."""
        for node in self._answered:
            if node.content.attempt and node.content.attempt.answer is self._run.best:
                return node
        node = self.root
        while taken := [c for c in node.children if c.content.calls or not c.content.tool_calls]:
            node = max(taken, key=lambda child: child.value)
        return node


def _priority(node: SearchNode) -> tuple[bool, bool, float]:
    """Return a sort key that prefers passing answers, then open nodes, then higher values."""
    return node.content.passed, not node.closed, node.value
