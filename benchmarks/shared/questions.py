"""Public questions over documents. Half of each set is for training, and half is held out."""

from itertools import pairwise

import dspy
from shared.common import rows, shuffled

SETS = ("hotpotqa", "squad", "cmrc_zh")


def corpus(data, name):
    """The paragraphs by source. Where titles repeat, the source also has the paragraph's id."""
    return {_source(row): row["text"] for row in rows(data / name / "corpus.jsonl")}


def questions(data, name):
    """The training rows and the test rows. A question with no answer has an empty list."""
    by_id = {row.get("id"): _source(row) for row in rows(data / name / "corpus.jsonl")}
    examples = [
        dspy.Example(
            question=row["question"],
            answer=row["answers"] if "answers" in row else [row["answer"]],
            sources=row.get("supporting_titles")
            or ([by_id[row["paragraph"]]] if row["paragraph"] else []),
        ).with_inputs("question")
        for row in shuffled(rows(data / name / "questions.jsonl"))
    ]
    return examples[: len(examples) // 2], examples[len(examples) // 2 :]


def _source(row):
    return f"{row['title']} ({row['id']})" if "id" in row else row["title"]


class BM25:
    """`bm25s` used directly, with its English stemmer and stop words, or on Chinese bigrams."""

    def __init__(self, texts, is_chinese=False):
        import bm25s
        import Stemmer

        stemmer = Stemmer.Stemmer("english")

        def tokenize(texts):
            if is_chinese:
                return [[*text, *map("".join, pairwise(text))] for text in texts]
            return bm25s.tokenize(texts, stemmer=stemmer, return_ids=False, show_progress=False)

        self.sources, self.texts = list(texts), [f"{k}: {text}" for k, text in texts.items()]
        self._tokenize, self._index = tokenize, bm25s.BM25()
        self._index.index(tokenize(self.texts), show_progress=False)

    def __deepcopy__(self, memo):
        return self

    def top(self, query, k):
        return self._index.retrieve(self._tokenize([query]), k=k, show_progress=False).documents[0]
