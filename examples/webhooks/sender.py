"""Sends webhooks fairly among tenants, in order for each endpoint, and obeying Retry-After."""

import functools
from typing import Any

import httpx

from pgflowq import App, Snooze

app = App()
endpoints = app.limit("endpoints", concurrency=1, per="endpoint")


@functools.cache
def client() -> httpx.Client:
    return httpx.Client(timeout=10, trust_env=False)


@app.task(
    labels=["tenant"], fair_by="tenant", ordered_by="endpoint", limit=endpoints, max_attempts=8
)
def deliver(tenant: str, endpoint: str, event: dict[str, Any]) -> None:
    response = client().post(endpoint, json=event)
    if response.status_code == 429:
        endpoints.pause(seconds_to_wait(response), key=endpoint)
        raise Snooze(0)
    response.raise_for_status()


def seconds_to_wait(response: httpx.Response) -> int:
    """What Retry-After asks for, from a second to an hour. A date, or no header, gives a minute."""
    asked = response.headers.get("Retry-After", "")
    return min(max(int(asked), 1), 3600) if asked.isdecimal() else 60
