"""An app whose workflows are set by the test, in the variable WORKFLOWS."""

import json
import os
import time

from pydantic import BaseModel

from pgflowq import App, Context, Input
from tests.support.apps import flow_named


class Job(BaseModel):
    bucket: str = "live"
    day: int = 0


def make(workflows, environment=None, url=None):
    app = App(url, environment=environment)

    @app.task
    def stamp(ctx: Context):
        return {"tick": ctx.scheduled_for, "environment": ctx.environment}

    app.flow("gated").wait_for("gate")

    etl = app.flow("etl")

    @etl.step(tags=["source"])
    def extract(job: Job) -> list[str]:
        return [job.bucket]

    @etl.map(over=extract)
    def clean(item: str) -> str:
        return item.upper()

    @etl.step(depends_on=[clean], tags=["sink"])
    def load(clean: list[str], job: Input[Job], ctx: Context):
        return [*clean, job.day, ctx.environment, ctx.queue_name, ctx.is_last_attempt]

    @etl.step(depends_on=[load], tags=["chores"])
    def vacuum(load: list | None = None):
        return load is not None

    @app.task
    def nap():
        time.sleep(60)

    app.flow("outer").subflow(etl)

    app.environment("production")
    app.environment("staging", input={"bucket": "scratch"}, max_attempts=1)
    app.environment("staging", flows=[etl], steps={"load": {"queue": "staging_loads"}})
    app.environment("staging", steps={"nap": {"timeout": 0.05}})

    for name, options in workflows.items():
        options = dict(options)
        app.workflow(name, flow_named(app, options.pop("flow", "stamp")), **options)
    return app


app = make(json.loads(os.environ.get("WORKFLOWS", "{}")))
