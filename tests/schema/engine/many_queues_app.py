"""A flow with as many steps as it may have, each in a queue of its own."""

from pgflowq import App

app = App()
fanned = app.flow("fanned", step_queues=True)
for number in range(1000):
    fanned.step(lambda: 1, name=f"step_{number}")
