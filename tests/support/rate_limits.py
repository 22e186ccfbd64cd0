"""Rate limits as servers keep them. Each says how long a request would have to wait."""

import threading
import time
from collections import deque

from support.server import failure


class Sliding:
    def __init__(self, count, seconds):
        self.count, self.seconds, self.admitted = count, seconds, deque()

    def wait(self, now):
        while self.admitted and self.admitted[0] <= now - self.seconds:
            self.admitted.popleft()
        if len(self.admitted) >= self.count:
            return self.admitted[0] + self.seconds - now
        self.admitted.append(now)
        return 0


class Fixed(Sliding):
    def wait(self, now):
        return super().wait(now - now % self.seconds) and self.seconds - now % self.seconds


class Bucket(Sliding):
    full_at = 0

    def wait(self, now):
        full_at = max(self.full_at, now) + self.seconds / self.count
        if full_at > now + self.seconds + 1e-9:
            return full_at - now - self.seconds
        self.full_at = full_at
        return 0


class Limited:
    """A `Server.reply` behind a limit. `refused` has an entry for each request."""

    def __init__(self, reply, limit, with_headers=False):
        self.reply, self.limit, self.with_headers = reply, limit, with_headers
        self.refused, self.lock = [], threading.Lock()

    def __call__(self, body):
        with self.lock:
            self.refused.append(bool(wait := self.limit.wait(time.monotonic())))
        if not wait:
            return self.reply(body)
        headers = {
            "x-ratelimit-remaining-requests": "0",
            "x-ratelimit-reset-requests": f"{1000 * wait:.0f}ms",
        }
        return failure(429, "Rate limit reached.", headers if self.with_headers else {})
