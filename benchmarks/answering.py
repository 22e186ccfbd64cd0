"""Questions over documents: a compiled RAG, beside no documents and a DSPy program on BM25."""

from functools import partial

import dspy
from shared.common import GRANITE, Journal, open_model, parser
from shared.questions import BM25, SETS, corpus, questions
from shared.recording import compiled, recorded

import stratagem as sg
from stratagem.metrics import answer_f1, answer_match
from stratagem.signatures.rag import Read

PROGRAMS = ("RAG", "No documents", "DSPy on BM25")
BRIEFLY = "Answer in as few words as will do."


class PlainRAG(dspy.Module):
    """The program of DSPy's tutorials, with our instruction and the adapter that sends a schema."""

    def __init__(self, index, k):
        self.index, self.k = index, k
        instruction = Read.instructions
        self.answer = dspy.Predict(
            dspy.Signature("passages: list[str], question -> answer", instruction)
        )

    def forward(self, question):
        passages = [self.index.texts[at] for at in self.index.top(question, self.k)]
        with dspy.context(adapter=dspy.JSONAdapter()):
            return self.answer(passages=passages, question=question)


def make(name, texts, train, args, is_chinese):
    """The program, and what is kept of its compile."""
    if name == "RAG":
        search = sg.DemoSearch(answer_f1, budget=sg.Budget(calls=args.calls), max_demos=args.demos)
        student = sg.RAG("question -> answer", documents=sg.Documents(texts), k=args.k)
        program, found = compiled(search, student, trainset=train)
        return program, found | {"k": program.k, "hops": program.hops, "window": program.window}
    answerable = [row for row in train if row.answer]
    if name == "No documents":
        demos = [{"question": row.question, "answer": row.answer[0]} for row in answerable[:5]]
        return sg.FewShot("question -> answer", instructions=BRIEFLY, demos=demos), {}
    optimizer = dspy.BootstrapFewShot(
        answer_f1, max_bootstrapped_demos=args.demos, max_labeled_demos=0
    )
    with recorded():
        student = PlainRAG(BM25(texts, is_chinese), args.k or 3)
        return optimizer.compile(student, trainset=answerable[: args.calls]), {"k": student.k}


def measure(name, dataset, args):
    train, test = questions(args.data, dataset)
    answerable = [row for row in test if row.answer][: args.test]
    # Only a RAG can be unsure, so the others are spared the questions that have no answer.
    others = [row for row in test if not row.answer and name == "RAG"][: args.unanswerable]
    program, found = make(name, corpus(args.data, dataset), train, args, dataset.endswith("zh"))
    with recorded():
        outcomes = sg.evaluate(
            program, answerable + others, metric=answer_f1, concurrency=1
        ).outcomes
    for outcome in outcomes:
        if outcome.score is None:
            raise outcome.error
    scored = outcomes[: len(answerable)]
    line = {
        "scores": "".join(
            str(int(bool(o.prediction) and answer_match(o.example, o.prediction))) for o in scored
        ),
        "f1": [round(outcome.score, 2) for outcome in scored],
        "tokens": round(sum(outcome.uncached.tokens for outcome in outcomes) / len(outcomes)),
    }
    if name == "RAG":
        unsure = "".join(str(int(not o.prediction or o.prediction.run.unsure)) for o in outcomes)
        line |= {"unsure": unsure[: len(scored)], "unsure_unanswerable": unsure[len(scored) :]}
    return line | found


def main():
    flags = parser(__doc__, GRANITE)
    flags.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    flags.add_argument("--only", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    flags.add_argument("--test", type=int, default=150, help="answerable test rows")
    flags.add_argument("--unanswerable", type=int, default=40, help="test rows with no answer")
    flags.add_argument("--calls", type=int, default=60, help="for each compile")
    flags.add_argument("--demos", type=int, default=2, help="the most for each compile")
    flags.add_argument("--k", type=int, help="passages; by default tuned for RAG, and 3 for DSPy")
    args, journal = flags.parse_args(), Journal("answering")
    dspy.configure(lm=open_model(args, max_tokens=100, seed=0))
    for dataset in args.sets:
        for name in args.only:
            key = {"model": args.model, "set": dataset, "program": name, "test": args.test}
            journal.once(partial(measure, name, dataset, args), **key)


if __name__ == "__main__":
    main()
