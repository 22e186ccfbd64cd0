"""An HTTP client that takes far less CPU than the server that it measures."""

import asyncio
import json
from urllib.parse import urlsplit


class Connection:
    """One kept-alive connection. After an OSError, the next request opens another."""

    def __init__(self, url):
        self._address, self._streams = urlsplit(url), None

    async def send(self, path, body=None, key="caller-key"):
        """Return the status and the JSON reply. Without a body, the method is GET."""
        content = b"" if body is None else json.dumps(body).encode()
        head = (
            f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: localhost\r\n"
            f"Authorization: Bearer {key}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(content)}\r\n\r\n"
        )
        try:
            if not self._streams:
                address = self._address
                self._streams = await asyncio.open_connection(address.hostname, address.port)
            reader, writer = self._streams
            writer.write(head.encode() + content)
            reply = (await reader.readuntil(b"\r\n\r\n")).lower()
            size = int(reply.partition(b"content-length:")[2].split()[0])
            return int(reply.split()[1]), json.loads(await reader.readexactly(size))
        except (OSError, asyncio.IncompleteReadError) as error:
            self.close()
            raise ConnectionError from error

    def close(self):
        if self._streams:
            self._streams[1].close()
        self._streams = None
