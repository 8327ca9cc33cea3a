"""An agent that searches until it can write a report, and publishes that if a person approves."""

from datetime import timedelta

from model import ask_model

from pgflowq import App, Context, Fail, WaitTimeout

MOST_TURNS = 20

app = App()


@app.task
def search(query: str) -> str:
    return f"A page about {query}"


@app.task
def research(ctx: Context, question: str) -> str:
    notes = [question]
    for turn in range(MOST_TURNS):
        reply = ctx.checkpoint(f"ask-{turn}", ask_model, notes)
        ctx.emit({"text": reply.text})
        if not reply.searches:
            break
        notes += ctx.run_many(f"search-{turn}", search, [{"query": q} for q in reply.searches])
    else:
        raise Fail(f"The model still had no report after {MOST_TURNS} turns.")

    ctx.emit({"text": "May I publish it?", "needs_approval": True})
    outcome = ctx.checkpoint("publish", publish, reply.text) if is_approved(ctx) else "Dropped."
    ctx.emit({"text": outcome})
    return outcome


def is_approved(ctx: Context) -> bool:
    try:
        return ctx.wait_for("approval", timeout=timedelta(days=1)) is True
    except WaitTimeout:
        return False


def publish(report: str) -> str:
    print(report)
    return "Published."
