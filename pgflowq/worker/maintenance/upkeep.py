"""The slow chores: retention, and the telemetry report if an operator has turned it on."""

from __future__ import annotations

import asyncio
import logging
import time

from pgflowq.db.database import Database
from pgflowq.operations import retention, telemetry

logger = logging.getLogger("pgflowq.worker")

_REST_SECONDS = 20.0


async def keep_up(database: Database) -> None:
    """Do one round. Deleting takes at most half the time, and walking past what stays far less."""
    began_at = time.monotonic()
    batch = await asyncio.to_thread(retention.apply_retention, database)
    took = time.monotonic() - began_at
    if batch.deleted_runs:
        logger.debug("pruned %d runs", batch.deleted_runs)
    if batch.goes_on:
        await asyncio.sleep(took if batch.deleted_runs else min(100 * took, 1.0))
        return
    if outcome := await asyncio.to_thread(telemetry.send_if_due, database):
        logger.info("sent the daily telemetry report: %s", outcome)
    await asyncio.sleep(_REST_SECONDS)
