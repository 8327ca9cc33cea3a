"""Runs to signal, cancel and retry in a caller's transaction."""

AWKWARD = "100% of 'it' \\ :name $1 %s::jsonb %(x)s größe"


def invoice_flow(app):
    invoice = app.flow("invoice", labels=["customer"])

    @invoice.step(depends_on=[invoice.wait_for("paid")])
    def book(paid: str) -> None: ...

    return invoice


def runs_to_steer(invoice):
    """Runs to signal, to cancel and to retry, and a function that says which of those happened."""
    runs = signalled, cancelled, retried = invoice.start_many([{}] * 3)
    retried.cancel()
    return runs, lambda: [
        signalled.steps()["paid"].output == AWKWARD,
        cancelled.status() == "cancelled",
        retried.status() == "started",
    ]
