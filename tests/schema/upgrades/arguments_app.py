"""Two releases of some tasks. Each result says which release's function made it."""

from pgflowq import App

old, new = App(), App()


@old.task(name="resize")
def old_resize(width, sharpen=False):
    return "old"


@new.task(name="resize")
def new_resize(width, quality=80):
    return "new"


@old.task(name="notify")
def old_notify(user):
    return "old"


@new.task(name="notify")
def new_notify(user, channel):
    return "new"
