"""Works out the run that a workflow would start now: its version, input, steps and release."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pgflowq.client.client import Client
from pgflowq.client.starting import encoded_inputs
from pgflowq.client.versions import current_version, version_in_environment
from pgflowq.db.database import Database
from pgflowq.definitions.environments import with_overrides
from pgflowq.definitions.selection import selected_steps
from pgflowq.definitions.workflow import WorkflowDefinition
from pgflowq.payloads.encoding import JsonText
from pgflowq.releases import releases


def new_run(
    database: Database,
    workflow: WorkflowDefinition,
    usual_environment: str | None,
    git_commit: str | None = None,
) -> dict[str, Any]:
    """The fields of pgflowq.new_run for a run as of now. Raises DefinitionError.

    The last two arguments describe whoever starts it, for a workflow that leaves them open.
    """
    flow_name = workflow.flow_name
    environment = workflow.environment or usual_environment
    release_id = pinned_commit = None
    if workflow.release:
        release = releases.find_release(database, workflow.release, flow_name, environment)
        release_id, pinned_commit = release.id, release.git_commit
        version_id = release.versions[flow_name]
        environment = environment or release.environment
    else:
        version_id = workflow.version_id or current_version(database, flow_name)
        if git_commit:
            release_id = releases.release_of(
                database, git_commit, flow_name, version_id, environment
            )
    version = version_in_environment(database, version_id, environment)
    return {
        "workflow_name": workflow.workflow_name,
        "version_id": version.version_id,
        "input": with_overrides(workflow.input.encode(), version.input_overrides).decode(),
        "selected_steps": selected_steps(version.graph, workflow.selection),
        "environment": environment,
        "release_id": release_id,
        "pinned_commit": pinned_commit,
    }


def checked_against_code(client: Client, workflow: WorkflowDefinition) -> WorkflowDefinition:
    """The definition for this app's code. If a release decides what runs, the code has no say."""
    database, flow = client.database, client.app.flows[workflow.flow_name]
    own = replace(workflow, version_id=client.version_of(flow))
    if not workflow.release:
        run = database.retry(lambda: new_run(database, own, client.app.environment))
        encoded_inputs(
            flow, [JsonText(run["input"])], database.payload_limits, run["selected_steps"]
        )
    return own
