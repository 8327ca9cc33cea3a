-- Returns a workflow's row as JSON for Python. The input stays text, so that no number is rounded.
create or replace function pgflowq.workflow_json(workflow pgflowq.workflows)
returns jsonb
language plpgsql stable as $$
begin
    return to_jsonb(workflow) - 'held_by' - 'app_flows'
        || jsonb_build_object('input', workflow.input::text);
end
$$;
