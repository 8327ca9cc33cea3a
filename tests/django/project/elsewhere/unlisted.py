import sys

from config.api import task

assert "worker" not in sys.argv, "a worker has imported this"


@task
def unlisted(): ...
