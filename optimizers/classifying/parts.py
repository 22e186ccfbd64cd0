"""The classifiers and the cascade within a program that is raced."""

from dataclasses import replace

import dspy

from stratagem.data.splitting import Split, distinct
from stratagem.modules.cascade import Cascade
from stratagem.modules.classifier import Classifier
from stratagem.modules.classifying.labels import Labels, Output
from stratagem.optimizers.classifying.cascades import certify_threshold
from stratagem.optimizers.classifying.reporting import in_words
from stratagem.optimizers.classifying.rows import give_examples, missing_field
from stratagem.optimizers.classifying.tuning import Options, Tuning
from stratagem.optimizers.racing.session import Session
from stratagem.runtime.common.parts import parts_of

_SHARE_BEFORE_THE_RACE = 0.3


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
    for number, (path, part) in enumerate(classifiers.items(), 1):
        own = options if part is cheap else replace(options, min_accuracy=None)
        tuning = Tuning(part, with_demos_of(part, pool), [], session.runs, session.spending, own)
        await tuning.run(used + (1 - used) * _SHARE_BEFORE_THE_RACE * number / len(classifiers))
        session.promise = session.promise or tuning.promise
        session.lasting_notes.append(f"Before the race, {path} became {in_words(tuning)}.")
        session.freeze(path, part)
    if options.min_accuracy and isinstance(program, Cascade):
        program.threshold = None
        if not session.promise:
            await certify_threshold(session, program, options.min_accuracy, _SHARE_BEFORE_THE_RACE)


def with_demos_of(classifier: Classifier, examples: list[dspy.Example]) -> list[dspy.Example]:
    """The examples, and then those of the classifier's demos that have other inputs."""
    inputs = classifier.signature.input_fields
    demos = [dspy.Example(dict(demo)).with_inputs(*inputs) for demo in classifier.predict.demos]
    return distinct([*examples, *demos])


def fit_on_everything(program: dspy.Module, parts: Split) -> str | None:
    """Give any tuned classifier the rows that were held out too, and return a note on that."""
    examples = [*parts.pool, *parts.selection, *([] if parts.test_was_given else parts.test)]
    classifiers = _tunable(program, examples).values()
    if not (tuned := [each for each in classifiers if each.policy.value]):
        return None
    for classifier in tuned:
        give_examples(classifier, with_demos_of(classifier, examples))
    return f"After the estimate, the regression was fitted on all {len(examples):,} training rows."
