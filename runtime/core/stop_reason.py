"""Why a run ended."""

from enum import StrEnum


class StopReason(StrEnum):
    """The stop reasons of the built-in patterns. A custom pattern may use any text.

    Each is equal to its name in lower case, which is what `run.stop_reason` holds.
    """

    FINISHED = "finished"
    ERROR = "error"
    BAD_REPLY = "bad_reply"
    CONTEXT_LIMIT = "context_limit"
    APPROVAL_NEEDED = "approval_needed"
    # The limits of a budget.
    CALL_LIMIT = "call_limit"
    TOKEN_LIMIT = "token_limit"
    TIME_LIMIT = "time_limit"
    COST_LIMIT = "cost_limit"
    # A loop that was stopped on its way to an answer.
    STEP_LIMIT = "step_limit"
    REPLAN_LIMIT = "replan_limit"
    REPEATING = "repeating"
    NO_PROGRESS = "no_progress"
    # A loop that made all its attempts, of which none passed.
    ROUND_LIMIT = "round_limit"
    TRIAL_LIMIT = "trial_limit"
    ROLLOUT_LIMIT = "rollout_limit"
    EXHAUSTED = "exhausted"


OUT_OF_BUDGET = frozenset(
    {StopReason.CALL_LIMIT, StopReason.TOKEN_LIMIT, StopReason.TIME_LIMIT, StopReason.COST_LIMIT}
)
OUT_OF_ATTEMPTS = frozenset(
    {StopReason.ROUND_LIMIT, StopReason.TRIAL_LIMIT, StopReason.ROLLOUT_LIMIT, StopReason.EXHAUSTED}
)
