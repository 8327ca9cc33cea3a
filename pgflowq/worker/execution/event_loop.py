"""The event loop that all the async handlers of a process share."""

import asyncio
import threading
from contextlib import suppress


def start_event_loop() -> asyncio.AbstractEventLoop:
    """Run a new loop on a thread of its own, for as long as the process lives."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        asyncio.set_event_loop(loop)
        while True:
            # asyncio lets these two escape from a task, and they would end the loop for all.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, name="pgflowq-async", daemon=True).start()
    return loop
