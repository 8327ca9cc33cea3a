from config.api import task


@task
def viewed():
    return "viewed"
