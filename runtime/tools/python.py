"""The sandbox as a tool."""

from stratagem.runtime.core.loops import run_sync
from stratagem.runtime.lm.adapter.fenced import unfenced
from stratagem.runtime.tools.declaring import read_only
from stratagem.runtime.tools.sandbox.session import Execution, Session


class CodeError(ValueError):
    """The code failed. The message is written for the model."""


@read_only
def python(code: str) -> str:
    """Runs Python in a sandbox, and gives what it prints. Each call starts afresh."""

    async def run() -> Execution:
        async with Session() as session:
            return await session.run(unfenced(code))

    execution = run_sync(run())
    if execution.error is not None:
        before = f"\nBefore that it printed: {execution.output}" if execution.output else ""
        raise CodeError(execution.error + before)
    return execution.output or "It printed nothing. Use print() to see a value."
