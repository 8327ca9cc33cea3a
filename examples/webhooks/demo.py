"""Sends a large tenant's webhooks and then a small one's, and reports what the receiver saw."""

import sys
from collections import defaultdict
from itertools import pairwise

import httpx
from sender import deliver

RECEIVER = sys.argv[1]
NUMBERS = list(range(1, 11))

receiver = httpx.Client(transport=httpx.HTTPTransport(retries=5))
receiver.get(RECEIVER)  # Waits until it is listening.

runs = deliver.delay_many(
    (tenant, f"{RECEIVER}/{tenant}/{endpoint}", {"tenant": tenant, "number": number})
    for tenant, endpoint_count in [("large", 100), ("small", 1)]
    for number in NUMBERS
    for endpoint in range(endpoint_count)
)
for run in runs:
    run.get(timeout=60)

requests = receiver.get(RECEIVER).json()
by_endpoint = defaultdict(list)
for request in requests:
    by_endpoint[request["path"]].append(request)

tenants = [request["tenant"] for request in requests if not request["wait"]]
last = max(place for place, tenant in enumerate(tenants, 1) if tenant == "small")
print(f"Delivered: {len(tenants)} webhooks.")
print(f"Fair: the small tenant's last webhook was delivery number {last}.")

in_order = sum(
    [request["number"] for request in seen if not request["wait"]] == NUMBERS
    for seen in by_endpoint.values()
)
print(f"Ordered: {in_order} of {len(by_endpoint)} endpoints got their webhooks in order.")

waited = [
    following["at"] - request["at"] >= request["wait"]
    for seen in by_endpoint.values()
    for request, following in pairwise(seen)
    if request["wait"]
]
print(f"Paused: {sum(waited)} of {len(waited)} endpoints that answered 429 got their full pause.")
