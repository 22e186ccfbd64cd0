"""Awaiting the user's modules, be they synchronous or not."""

from typing import Any

import dspy

from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.loops import off_loop


async def call_module(module: dspy.Module, inputs: dict[str, Any]) -> dspy.Prediction:
    """Await any module. One that is only synchronous runs in a thread."""
    if isinstance(module, dspy.Predict) and not isinstance(
        inputs.get("lm") or module.lm or dspy.settings.lm, dspy.BaseLM
    ):
        raise InputError(
            "No model is set. Call dspy.configure(lm=...) with stratagem.connect(...), "
            "stratagem.local(...) or any dspy.LM."
        )
    if compiled_for := getattr(module, "_compiled_for", None):
        compiled_for.check(module)
    if hasattr(module, "aforward"):
        prediction: dspy.Prediction = await module.acall(**inputs)
        return prediction
    return await off_loop(lambda: module(**inputs))
