from celery import bootsteps

from tests.broker.apps.common import app, task


class Extra(bootsteps.StartStopStep):
    pass


app.steps["consumer"].add(Extra)


@task(Strategy="elsewhere:strategy")
def strange(self):
    pass
