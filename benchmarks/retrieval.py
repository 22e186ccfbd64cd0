"""Recall of the labelled paragraphs, and the speed of an index. No language model is used."""

import random
import tempfile
import time
from statistics import median

from shared.common import parser, record
from shared.questions import BM25, SETS, corpus, questions

import stratagem as sg

K = {"hotpotqa": 4, "squad": 3, "cmrc_zh": 3}


def recall(data, name):
    """For each answerable test question, whether all its paragraphs are among the first k."""
    texts, k = corpus(data, name), K[name]
    documents, plain = sg.Documents(texts), BM25(texts, is_chinese=name.endswith("zh"))
    searches = {
        "bm25s": lambda query: [plain.sources[at] for at in plain.top(query, k)],
        "one hop": lambda query: [each.source for each in documents.search(query, k)],
        "two hops": lambda query: [each.source for each in documents.search(query, k, hops=2)],
    }
    test = [row for row in questions(data, name)[1] if row.sources]
    return {"k": k} | {
        label: "".join(str(int(set(row.sources) <= set(search(row.question)))) for row in test)
        for label, search in searches.items()
    }


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def speed(data, size):
    """On passages that each hold 80 words drawn from the HotpotQA paragraphs."""
    words, draw = " ".join(corpus(data, "hotpotqa").values()).split(), random.Random(0)
    texts = {f"Text {at}": " ".join(draw.choices(words, k=80))[:1000] for at in range(size)}
    queries = [row.question for row in questions(data, "hotpotqa")[1]]
    documents, building = timed(sg.Documents, texts)
    plain = BM25(texts)
    with tempfile.TemporaryDirectory() as folder:
        documents.save(folder)
        del documents
        documents, opening = timed(sg.Documents.load, folder)
    searches = {
        "search": lambda query: documents.search(query, 4),
        "search_two_hops": lambda query: documents.search(query, 4, hops=2),
        "search_bm25s": lambda query: plain.top(query, 4),
    }
    seconds = {"build": building, "open": opening, "first_search": timed(documents.search, "a")[1]}
    for name, search in searches.items():
        seconds[name] = median(timed(search, query)[1] for query in queries)
    return {"passages": len(documents)} | {k: round(v, 6) for k, v in seconds.items()}


def main():
    flags = parser(__doc__)
    flags.add_argument("--only", choices=["recall", "speed"])
    flags.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    args = flags.parse_args()
    if args.only != "speed":
        record("retrieval_recall", {name: recall(args.data, name) for name in SETS})
    if args.only != "recall":
        sg.Documents(["The libraries are imported before anything is timed."])
        record("retrieval_speed", [speed(args.data, size) for size in args.sizes])


if __name__ == "__main__":
    main()
