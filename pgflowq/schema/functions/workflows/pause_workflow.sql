-- Stops a workflow from firing until it is resumed.
create or replace function pgflowq.pause_workflow(workflow text)
returns void
language plpgsql security definer as $$
begin
    update pgflowq.workflows set paused = true where workflow_name = workflow;
end
$$;
