-- Deletes a workflow and its firings, but not its runs.
create or replace function pgflowq.delete_workflow(workflow text)
returns void
language plpgsql security definer as $$
declare
    holders uuid[];
begin
    perform pgflowq.lock_workflows();
    delete from pgflowq.workflows where workflow_name = workflow
    returning pgflowq.serving_among(held_by) into holders;
    if holders <> '{}' then
        raise exception 'Workflow "%" is in the code of a running worker, which would bring it back.',
            workflow using errcode = 'PQ001', hint = 'Pause it, or remove it from the code.';
    end if;
end
$$;
