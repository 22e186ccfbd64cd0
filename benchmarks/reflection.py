"""Does reflecting pay? One sentence that uses six given words, at an equal budget of calls."""

import random
import re

import dspy
from shared.common import LARGER_MODEL, open_model, parser, record

import stratagem as sg

WORDS = (
    "dog river lamp teacher garden window bread train coin letter mountain chair doctor apple "
    "bridge clock horse island jacket kitchen ladder market needle ocean pencil queen rope shadow "
    "tower violin wagon candle forest mirror basket engine feather hammer pillow soldier",
    "carry paint whisper climb borrow melt chase fold measure repair",
    "quiet purple heavy narrow frozen ancient bitter hollow gentle rusty",
)


class Sentence(dspy.Signature):
    """Write one sentence that uses all of the words."""

    words: str = dspy.InputField()
    sentence: str = dspy.OutputField()


def check(inputs, prediction):
    """A word counts in any regular form. A bare list of the words is no sentence."""
    words, text = inputs["words"].split(", "), prediction.sentence.strip().lower()
    stems = {word: re.sub("[ey]$", "", word) for word in words}
    missing = [word for word in words if not re.search(rf"\b{stems[word]}[a-z]{{0,4}}\b", text)]
    if re.search(r"[.!?]\s+\S", text) or len(text.split()) < len(words) + 3:
        return dspy.Prediction(score=0, feedback="That is not exactly one whole sentence.")
    feedback = f"These words are missing: {', '.join(missing)}." if missing else ""
    return dspy.Prediction(score=1 - len(missing) / len(words), feedback=feedback)


def inputs(seed, count):
    rng, (nouns, verbs, adjectives) = random.Random(seed), map(str.split, WORDS)
    for _ in range(count):
        six = [*rng.sample(nouns, 4), rng.choice(verbs), rng.choice(adjectives)]
        yield dspy.Example(words=", ".join(rng.sample(six, 6))).with_inputs("words")


def uses_all(example, prediction):
    return check(example, prediction).score == 1


flags = parser(__doc__, LARGER_MODEL, data=False)
flags.add_argument("-n", type=int, default=20, help="inputs")
flags.add_argument("--calls", type=int, default=5, help="for each input")
flags.add_argument("--only", nargs="+", help="some of the patterns; nothing is then recorded")
flags.add_argument("--dev", action="store_true", help="other inputs, printed, to read replies")
args = flags.parse_args()

shared = {"evaluator": check, "budget": sg.Budget(calls=args.calls)}
draft, plenty = sg.ZeroShot(Sentence), args.calls
patterns = {
    "first draft": draft,
    "retries": sg.Reflexion(draft, reflect=False, max_trials=plenty, **shared),
    "SelfRefine": sg.SelfRefine(draft, max_rounds=(plenty - 1) // 2, **shared),
    "SelfRefine, no critic": sg.SelfRefine(draft, critic=False, max_rounds=plenty - 1, **shared),
    "Reflexion": sg.Reflexion(draft, max_trials=(plenty + 1) // 2, **shared),
    "LATS": sg.LATS(Sentence, samples=2, revise=True, **shared),
}
examples = list(inputs(seed=int(args.dev), count=args.n))
dspy.configure(lm=open_model(args, max_tokens=200, seed=0))

results = {}
for name in args.only or patterns:
    result = sg.evaluate(patterns[name], examples, metric=uses_all)
    results[name] = {
        "score": str(result.score),
        "passed": [int(outcome.score) for outcome in result.outcomes],
        "no_answer": len(result.failures),
        "calls": round(result.usage.calls / args.n, 1),
        "tokens": round(result.usage.tokens / args.n),
    }
    print(name, results[name], flush=True)
    for outcome in result.outcomes if args.dev else ():
        print(outcome.example.words, outcome.error or "", f"{outcome.seconds:.0f} s")
        for step in (outcome.prediction or outcome.error).run.steps:
            print("   ", step.role, getattr(step, "outputs", None) or getattr(step, "feedback", ""))
if not (args.only or args.dev):
    record("reflection", {"model": args.model, "budget": args.calls, "patterns": results})
