"""An MCP server over streamable HTTP, on the socket whose number is its argument."""

import socket
import sys

import uvicorn
from mcp import types
from mcp.server import Server
from starlette.responses import Response

PAGES = {None: ("read file", ""), "": ("read_file", None)}
PARTS = [
    {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "The text."}},
    {"type": "resource_link", "uri": "file:///b.txt", "name": "The link"},
]


async def list_tools(_context, params):
    name, cursor = PAGES[params.cursor if params else None]
    tool = types.Tool(name=name, input_schema={"type": "object"})
    return types.ListToolsResult(tools=[tool], next_cursor=cursor)


async def call_tool(_context, params):
    return types.CallToolResult(content=[{"type": "text", "text": params.name}, *PARTS])


inner = Server("test", on_list_tools=list_tools, on_call_tool=call_tool).streamable_http_app()


async def app(scope, receive, send):
    is_let_in = scope["type"] != "http" or (b"authorization", b"Bearer k") in scope["headers"]
    await (inner if is_let_in else Response(status_code=401))(scope, receive, send)


listener = socket.socket(fileno=int(sys.argv[1]))
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
