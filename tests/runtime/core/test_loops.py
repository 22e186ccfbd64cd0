import asyncio

import pytest

from stratagem.runtime.core.loops import in_thread


def test_a_closed_event_loop_is_not_left_for_a_later_call():
    def untidy():
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        loop.close()

    for _ in range(20):
        in_thread(untidy).result()
        with pytest.raises(RuntimeError, match="no current event loop"):
            in_thread(asyncio.get_event_loop).result()
