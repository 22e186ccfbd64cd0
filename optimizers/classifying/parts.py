"""The classifiers and the cascade within a program that is raced."""

from dataclasses import replace

import dspy

from stratagem.data.splitting import Split, corrects, distinct, input_key
from stratagem.modules.cascade import Cascade
from stratagem.modules.classifier import Classifier
from stratagem.modules.classifying.labels import Labels, Output
from stratagem.modules.classifying.state import ALWAYS, Certificate, Policy
from stratagem.optimizers.classifying.cascades import certify_cheap_module, certify_strong_module
from stratagem.optimizers.classifying.reporting import in_words
from stratagem.optimizers.classifying.rows import give_examples, missing_field
from stratagem.optimizers.classifying.tuning import Options, Tuning
from stratagem.optimizers.racing.session import Session
from stratagem.optimizers.scoring.report import report_of
from stratagem.runtime.core.parts import parts_of

_SHARE_BEFORE_THE_RACE = 0.3
_SHARE_WITH_A_CERTIFICATE = 0.5  # Where a cascade's strong module is measured before it too.


def promised_accuracy(program: dspy.Module) -> float | None:
    """Return the `min_accuracy` that a classifier or a cascade was compiled with, if any."""
    if (report := report_of(program)) and report.promise:  # Release 0.1 saved it only there.
        return report.promise.accuracy
    if isinstance(program, Cascade):
        own = program.certificate
        return own["min_accuracy"] if own else promised_accuracy(program.module)
    policy = program.policy.value if isinstance(program, Classifier) else None
    return policy.min_accuracy if policy else None


def require_accuracy(program: Classifier | Cascade, accuracy: float) -> None:
    """Have the next compile certify this accuracy. Until then, every answer is marked unsure."""
    if isinstance(program, Cascade):
        program.threshold = ALWAYS
        program.certificate = Certificate(min_accuracy=accuracy).model_dump()
    else:
        program.policy.value = Policy(min_accuracy=accuracy, unsure_below=ALWAYS)


def _tunable(program: dspy.Module, examples: list[dspy.Example]) -> dict[str, Classifier]:
    """The classifiers that aren't frozen, and for which the examples have inputs and labels."""
    free = program.predictors()
    return {
        path: part
        for path, part in parts_of(program, Classifier).items()
        if part.predict in free
        and not missing_field(part, examples[0])
        and len(Labels(Output.of(part.signature), examples)) > 1
    }


async def tune_parts(session: Session, program: dspy.Module, options: Options) -> None:
    """Tune each classifier on the examples for demos, and freeze it, before any race."""
    pool, used = session.parts.pool, session.share_used
    classifiers = _tunable(program, pool)
    cheap = program.module if isinstance(program, Cascade) else program
    accuracy, confidences = options.min_accuracy or promised_accuracy(program), None
    for number, (path, part) in enumerate(classifiers.items(), 1):
        own = replace(options, min_accuracy=accuracy if part is cheap else None)
        rows = distinct(with_demos_of(part, pool))
        tuning = Tuning(part, rows, [], session.runs, session.spending, own)
        await tuning.run(used + (1 - used) * _SHARE_BEFORE_THE_RACE * number / len(classifiers))
        if part is cheap:
            session.promise = tuning.promise
            confidences = [(answer.row.example, answer.confidence) for answer in tuning.answers]
        elif tuning.promise:
            session.lasting_notes.append(f"For {path}: {tuning.promise}")
        session.lasting_notes.append(f"Before the race, {path} became {in_words(tuning)}.")
        session.freeze(path, part)
    if accuracy and isinstance(program, Cascade):
        program.threshold = None
        measured = confidences or await certify_cheap_module(
            session, program, accuracy, _SHARE_BEFORE_THE_RACE
        )
        await certify_strong_module(session, program, measured, _SHARE_WITH_A_CERTIFICATE)


def with_demos_of(classifier: Classifier, examples: list[dspy.Example]) -> list[dspy.Example]:
    """Return the examples and the classifier's demos, the demos first.

    A demo that an example repeats is left out. One that an example corrects stays before it, so
    that `split` can report the correction, and `distinct` takes the later label.
    """
    inputs, outputs = list(classifier.signature.input_fields), classifier.signature.output_fields
    latest = {input_key(example, inputs): example for example in examples}
    demos = [
        dspy.Example(dict(demo)).with_inputs(*inputs)
        for demo in classifier.predict.demos
        if (row := latest.get(input_key(demo, inputs))) is None or corrects(row, demo, outputs)
    ]
    return [*demos, *examples]


def fit_on_everything(program: dspy.Module, parts: Split) -> str | None:
    """Give any tuned classifier the rows that were held out too, and return a note on that."""
    examples = parts.all_training_rows
    classifiers = _tunable(program, examples).values()
    if not (tuned := [each for each in classifiers if each.policy.value]):
        return None
    for classifier in tuned:
        give_examples(classifier, distinct(with_demos_of(classifier, examples)))
    return f"After the estimate, the regression was fitted on all {len(examples):,} training rows."
