from config.api import task


@task
def listed():
    return "listed"
