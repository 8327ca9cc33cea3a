"""Starts the agent, sends its stream to a browser as server-sent events, and takes approvals."""

import json
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

from agent import app, research
from fastapi import Body, Depends, FastAPI, Header, HTTPException
from fastapi.responses import FileResponse, PlainTextResponse, StreamingResponse

from pgflowq import Run, RunNotFound

api = FastAPI()


def find_run(run_id: str) -> Run[Any]:
    try:
        return app.get_run(run_id)
    except RunNotFound as error:
        raise HTTPException(404, str(error)) from None


FoundRun = Annotated[Run[Any], Depends(find_run)]


@api.get("/")
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("page.html"))


@api.post("/runs", status_code=202, response_class=PlainTextResponse)
def start(question: Annotated[str, Body(embed=True)]) -> str:
    return research.delay(question).id


@api.get("/runs/{run_id}/stream")
def stream(run: FoundRun, last_event_id: Annotated[int, Header()] = 0) -> StreamingResponse:
    async def events() -> AsyncIterator[str]:
        async for item in run.astream(after=last_event_id, follow=True):
            yield f"id: {item.id}\ndata: {json.dumps(item.value)}\n\n"
        # A browser connects again whenever a response ends, unless the page tells it to stop.
        yield f"event: end\ndata: {(await run.aprogress()).status}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


@api.post("/runs/{run_id}/approval", status_code=204)
def decide(run: FoundRun, approved: Annotated[bool, Body(embed=True)]) -> None:
    if not run.signal("approval", approved):
        raise HTTPException(409, "It has been decided already, or it is too late.")
