"""Nothing imports this. It is found because it imports pgflowq.django."""

from config.api import task

from pgflowq.django import app


@task
def _nested():
    return "nested"


@app.task
def native(number: int) -> int:
    return number + 1
