"""What the log, the commands and the dashboard say before and after a bulk action."""

from __future__ import annotations

from pgflowq.client.bulk import BulkProgress, Survey, Verb

_DONE = {"cancel": "Cancelled", "retry": "Retried"}


def what_matches(survey: Survey) -> str:
    parts = [f"{count:,} {status}" for status, count in survey.by_status.items()]
    if survey.nested:
        parts.append(f"{survey.nested:,} inside other runs")
    if not parts:
        return "No run matches."
    matches = f"The filter matches {_runs(survey.total)}: {', '.join(parts)}."
    if survey.leaves_cancelled:
        return f'{matches} Cancelled runs are retried only if you filter by the status "cancelled".'
    return matches


def what_was_done(verb: Verb, progress: BulkProgress) -> list[str]:
    lines = [f"{_DONE[verb]} {_runs(progress.changed)}."]
    if progress.skipped:
        example = f" For example: {progress.refusal}" if progress.refusal else ""
        lines.append(f"Skipped {progress.skipped:,} whose state does not allow it.{example}")
    if progress.nested:
        lines.append(
            f"Left {progress.nested:,} inside other runs. "
            "A subflow or a child run goes with its outermost run."
        )
    if progress.locked:
        lines.append(
            f"Left {progress.locked:,} that another transaction has locked. "
            "Do this again once it has ended."
        )
    return lines


def _runs(count: int) -> str:
    return "1 run" if count == 1 else f"{count:,} runs"
