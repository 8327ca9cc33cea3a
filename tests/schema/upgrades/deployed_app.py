"""Two releases of one app. Each output says which release's handlers made it."""

from pgflowq import App


def release(name):
    app = App()
    is_new = name == "new"

    def begin(flow_name):
        flow = app.flow(flow_name)
        flow.step(name="fetch")(lambda: [f"{name} fetch"])
        flow.wait_for("gate", depends_on=["fetch"])
        return flow

    adding = begin("adding")
    if is_new:
        adding.step(name="audit", depends_on=["fetch", "gate"])(lambda fetch: [*fetch, "new audit"])

        @adding.step(depends_on=["fetch", "gate", "audit"])
        def store(fetch, audit=None):
            return [*(audit or fetch), "new store"]
    else:
        adding.step(name="store", depends_on=["fetch", "gate"])(lambda fetch: [*fetch, "old store"])

    removing = begin("removing")
    if not is_new:
        removing.step(name="audit", depends_on=["gate"])(lambda: ["old audit"])
    removing.step(name="store", depends_on=["fetch", "gate"])(
        lambda fetch: [*fetch, f"{name} store"]
    )

    rewiring = begin("rewiring")
    rewiring.step(name="parse", depends_on=["fetch", "gate"])(
        lambda fetch: [*fetch, f"{name} parse"]
    )
    if is_new:
        rewiring.step(name="store", depends_on=["fetch", "gate"])(
            lambda fetch: [*fetch, "new store"]
        )
    else:
        rewiring.step(name="store", depends_on=["parse"])(lambda parse: [*parse, "old store"])

    return app


old, new = release("old"), release("new")
