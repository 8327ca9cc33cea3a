"""The flow worker: a supervisor that owns the connections, and children that run handlers.

A task passes through these parts, which `supervisor` wires together:

1. `claimer` claims it, if `catalog` lists its step and `prefetch` allows one more.
2. `dispatcher` hands it to a child process (see `process`).
3. The child makes one attempt at it (see `execution`) and sends back the result.
4. `completer` records the result, which waits in `backlog` until the database has it.

Everything that a worker does on a timer is listed in `maintenance.jobs`.
"""
