"""An app's flows and workflows by name, for apps that are built inside a function."""

from pgflowq import Flow, Workflow
from pgflowq.api.internals import client_of, parts_of


def flow_named(app, name):
    client = client_of(app)
    return Flow(client, client.app.flows[name])


def workflow_named(app, name):
    client = client_of(app)
    flow_name = client.app.workflows[name].definition.flow_name
    return Workflow(client, name, flow_named(app, flow_name))


def graph_of(flow):
    client, definition = parts_of(flow)
    return client.app.graph_of(definition)


def register(app):
    client = client_of(app)
    client.register(client.app.flows.values())
