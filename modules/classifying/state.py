"""What a classifier has learnt, as it is saved."""

import base64
import zlib
from typing import Self

import pydantic

MOST_WEIGHTS = 50_000_000
ALWAYS = 1.01  # Every confidence is below this.
_BYTES_OF_A_WEIGHT = 2


class _Saved(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    pass


class Regression(_Saved, frozen=True):
    """A linear model with a score for each label.

    Attributes:
        fitted_on: A digest of the examples, the labels and their descriptions.
        ngrams: Without an embedder, each input's character n-grams and their inverse document
            frequencies.
        probe: With an embedder, a few numbers from its vector for the first label's name, by which
            another embedder is noticed.
        features: The number of columns that the n-grams or the embeddings make.
        weights: A row for each feature and a column for each label, as little-endian 16-bit
            floats, compressed by zlib and written in Base64.
    """

    fitted_on: str
    ngrams: list[dict[str, float]] | None = None
    probe: list[float] | None = None
    features: pydantic.NonNegativeInt
    intercepts: list[float]
    weights: str

    def weight_bytes(self) -> bytes:
        size = self.features * len(self.intercepts) * _BYTES_OF_A_WEIGHT
        try:
            content = zlib.decompressobj().decompress(base64.b64decode(self.weights), size + 1)
        except zlib.error as error:
            raise ValueError(f"the weights can't be read ({error})") from None
        if len(content) != size:
            raise ValueError("the weights don't match the features and the labels")
        return content

    @pydantic.model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.features * len(self.intercepts) > 2 * MOST_WEIGHTS:
            raise ValueError("there are too many weights")
        if self.ngrams is not None and sum(map(len, self.ngrams)) != self.features:
            raise ValueError("the n-grams don't match the features")
        self.weight_bytes()
        return self


class Weights(_Saved, frozen=True):
    """A label's score is the sum of these, each multiplied by its evidence for that label.

    Attributes:
        regression: For the regression's score.
        frequency: For the logarithm of the label's share among the examples.
        bias: For every label. It matters only where an answer is a list of labels.
        vote: For a label that the model gave.
        listed: For a label that was on the model's shortlist.
        probability: For the logarithm of the model's probability, calibrated.
    """

    regression: float = 1.0
    frequency: float = 0.0
    bias: float = 0.0
    vote: float = 0.0
    listed: float = 0.0
    probability: float = 0.0


class Policy(_Saved, frozen=True):
    """When the model is asked, and how its reply is weighed. A compile learns these.

    Attributes:
        ask_below: The model is asked where the regression's confidence is below this.
        unsure_below: An answer is marked unsure below this confidence. None is the usual 0.8.
        shortlist: How many labels the model chooses among: those that the regression ranks first.
        shows_demos: Whether the model is shown the nearest demos.
        alone: The weights where the model is not asked, or its reply can't be used.
        favourites: By label, the logarithm of the model's mean probability over an even share.
    """

    ask_below: pydantic.NonNegativeFloat = 0.9
    unsure_below: pydantic.NonNegativeFloat | None = None
    shortlist: pydantic.PositiveInt = 20
    shows_demos: bool = True
    alone: Weights = Weights()
    with_vote: Weights = Weights(vote=3.0)
    with_probabilities: Weights = Weights(vote=1.0, probability=0.5)
    favourites: dict[str, float] = {}
