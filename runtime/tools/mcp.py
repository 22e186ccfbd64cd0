"""The tools of an MCP server."""

import asyncio
import atexit
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, Self

from stratagem.runtime.common.errors import InputError, missing_extra
from stratagem.runtime.common.loops import on_io_loop
from stratagem.runtime.tools.arguments import SchemaParameters
from stratagem.runtime.tools.tool import Tool

_SECONDS_TO_CLOSE = 10


def mcp_tools(
    command: Sequence[str], *, env: Mapping[str, str] | None = None, timeout: float = 60.0
) -> "McpTools":
    """Start an MCP server over stdio, and return its tools as a list. It needs the `mcp` extra.

    The server runs until `close()`, the end of a `with` block, or the end of the process. A tool
    counts as having side effects if the server hints that it isn't read-only.

    Args:
        command: The program and its arguments. No shell reads them.
        env: Variables for the server, which inherits only a few basic ones.
        timeout: Seconds for the server to start, and for each call.
    """
    if importlib.util.find_spec("mcp") is None:
        raise missing_extra("mcp", "MCP tools need mcp.")
    if isinstance(command, str) or not command:
        raise InputError("command must be a list, such as ['python', 'server.py'].")
    return McpTools([str(word) for word in command], dict(env or {}), timeout)


class McpTools(list[Tool]):
    """The session lives on the I/O loop, so its tools work from any thread or event loop."""

    def __init__(self, command: list[str], env: dict[str, str], timeout: float) -> None:
        import mcp

        server = mcp.StdioServerParameters(command=command[0], args=command[1:], env=env)
        self._client = mcp.Client(mcp.stdio_client(server, errlog=sys.__stderr__ or sys.stderr))
        self._ended: Future[None] = Future()
        listed: Future[list[Any]] = Future()
        self._session = on_io_loop(self._serve(listed))
        atexit.register(self.close)
        try:
            specs = listed.result(timeout)
        except Exception as error:
            self.close()
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise InputError(
                f"The MCP server {command[0]!r} didn't start: {str(error) or 'it gave no answer'}. "
                "Try the command in a terminal."
            ) from None
        super().__init__(self._tool(spec, timeout) for spec in specs)

    def close(self) -> None:
        """Stop the server."""
        atexit.unregister(self.close)
        self._session.cancel()
        wait([self._ended], _SECONDS_TO_CLOSE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _serve(self, listed: Future[list[Any]]) -> None:
        try:
            async with self._client:
                specs, cursor = list[Any](), None
                while True:
                    page = await self._client.list_tools(cursor=cursor)
                    specs += page.tools
                    if not (cursor := page.next_cursor):
                        break
                listed.set_result(specs)
                await asyncio.Event().wait()
        except Exception as error:
            if not listed.done():
                listed.set_exception(error)
        finally:
            self._ended.set_result(None)

    def _tool(self, spec: Any, timeout: float) -> Tool:
        async def call(**args: Any) -> Any:
            if self._session.done():
                raise ConnectionError("The tool's server has stopped.")
            return _value(
                await asyncio.wrap_future(on_io_loop(self._client.call_tool(spec.name, args)))
            )

        tool = Tool(
            call,
            name=spec.name,
            description=spec.description or "",
            side_effects=_writes(spec.annotations),
            timeout=timeout,
        )
        tool._parameters = SchemaParameters(spec.input_schema)
        return tool


def _writes(hints: Any) -> bool:
    if hints is None:
        return False
    if hints.read_only_hint is not None:
        return not hints.read_only_hint
    return hints.destructive_hint is not None  # It tells two kinds of writing apart.


def _value(result: Any) -> Any:
    text = "\n".join(getattr(part, "text", None) or f"[{part.type}]" for part in result.content)
    if result.is_error:
        raise RuntimeError(text)
    data = result.structured_content
    if isinstance(data, dict) and data.keys() == {"result"}:  # How servers wrap a bare value.
        return data["result"]
    return text if data is None else data
