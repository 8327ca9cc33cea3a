-- Returns whether a worker may fire a workflow. A workflow that is defined in code is fired by the
-- workers that declared that definition, which `held_by` lists. One that is saved only in the
-- database is fired by any worker that has its flow. A release's worker fires only pinned
-- workflows.
create or replace function pgflowq.can_fire(worker pgflowq.workers, workflow pgflowq.workflows)
returns boolean
language plpgsql stable as $$
begin
    if workflow.retired_at is not null or workflow.environment <> worker.environment then
        return false;
    elsif worker.pinned_only and workflow.release is null then
        return false;
    elsif not worker.pinned_only and workflow.version_id is not null then
        return worker.worker_id = any (workflow.held_by);
    end if;
    return exists (
        select from pgflowq.flow_versions
        where flow_name = workflow.flow_name and version_id = any (worker.version_ids)
    ) or exists (
        -- The flow has been renamed, and the worker serves its former name as an alias.
        select from pgflowq.steps
        where flow_name = workflow.flow_name and step_id = any (worker.step_ids)
    );
end
$$;
