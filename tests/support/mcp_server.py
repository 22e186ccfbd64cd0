"""An MCP server over stdio."""

import os

from mcp.server import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("test")
notes = []


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int = 10) -> int:
    """Adds."""
    return a + b


@server.tool(annotations=ToolAnnotations(read_only_hint=False))
def note(text: str) -> list[str]:
    notes.append(text)
    return notes


@server.tool()
def fail() -> str:
    raise ValueError("no")


@server.tool()
def pid() -> int:
    return os.getpid()


server.run()
