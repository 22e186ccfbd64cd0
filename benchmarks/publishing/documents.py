"""The manual's tables on questions over documents."""

import json

from publishing.cells import accuracy, gain, scores, table
from shared.common import RESULTS, Journal

SETS = {"hotpotqa": "HotpotQA", "squad": "SQuAD", "cmrc_zh": "CMRC, in Chinese"}


def _share(flags):
    return f"{accuracy(list(map(int, flags)))}, n={len(flags)}" if flags else ""


def retrieval_recall():
    found = json.loads((RESULTS / "retrieval_recall.json").read_text())
    searches = ("bm25s", "one hop", "two hops")
    body = [
        [
            SETS[name],
            len(line["bm25s"]),
            line["k"],
            *(accuracy(list(map(int, line[s]))) for s in searches),
        ]
        for name, line in found.items()
    ]
    return table(["Set", "Questions", "Passages", "`bm25s`", "One hop", "Two hops"], body)


def answering():
    journal, body = Journal("answering"), []
    for line in journal.lines:
        same = journal.find(program="RAG", **{k: line[k] for k in ("model", "set", "test")})
        lead = gain(scores(line), scores(*same)) if same and line not in same else ""
        body.append([SETS[line["set"]], line["program"], _share(line["scores"]), lead])
        body[-1] += [accuracy(line["f1"]), line["tokens"]]
        body[-1] += [_share(line.get(key)) for key in ("unsure", "unsure_unanswerable")]
    header = ["Set", "Program", "Exact match", "Our lead, in points", "F1", "Tokens an input"]
    return table([*header, "Unsure, of the answerable", "Unsure, of the others"], body)


def retrieval_speed():
    body = [
        [
            f"{line['passages']:,}",
            *(f"{line[key]:.2f}" for key in ("build", "open", "first_search")),
            *(f"{1000 * line[key]:.2f}" for key in ("search", "search_bm25s", "search_two_hops")),
        ]
        for line in json.loads((RESULTS / "retrieval_speed.json").read_text())
    ]
    header = ["Passages", "Seconds to build", "To open", "For the first search"]
    return table([*header, "Milliseconds a search", "With `bm25s`", "With two hops"], body)


TABLES = (retrieval_recall, answering, retrieval_speed)
