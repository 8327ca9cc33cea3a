-- Deletes a workflow that is in no app's code, and returns whether there was one. Its runs stay.
-- Like create_workflow, it locks only that row.
create or replace function pgflowq.unschedule_workflow(workflow text)
returns boolean
language plpgsql security definer as $$
begin
    delete from pgflowq.workflows where workflow_name = workflow and version_id is null;
    if found then
        return true;
    elsif exists (
        select from pgflowq.workflows
        where workflow_name = workflow and version_id is not null and retired_at is null
    ) then
        raise exception 'Workflow "%" is defined in code.', workflow
            using errcode = 'PQ001', hint = 'Pause it, or remove it from the code.';
    end if;
    return false;
end
$$;
