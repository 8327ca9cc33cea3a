-- Inserts or updates a workflow's definition. A paused workflow stays paused. An unchanged schedule
-- keeps its next tick, unless that tick passed while the workflow was retired.
create or replace function pgflowq.store_workflow(given pgflowq.workflows)
returns void
language plpgsql as $$
begin
    given.input := coalesce(given.input, 'null');
    given.defined_at := clock_timestamp();
    given.paused := false;
    insert into pgflowq.workflows as saved values (given.*)
    on conflict (workflow_name) do update
    set flow_name = given.flow_name, version_id = given.version_id, input = given.input,
        selection = given.selection, environment = given.environment, release = given.release,
        cron = given.cron, timezone = given.timezone, every_seconds = given.every_seconds,
        overlap = given.overlap, catch_up = given.catch_up, labels = given.labels,
        digest = given.digest, held_by = given.held_by, app_flows = given.app_flows, retired_at = null,
        defined_at = case when saved.digest = given.digest and saved.retired_at is null
            then saved.defined_at else given.defined_at
        end,
        next_fire_at = case
            when (saved.cron, saved.timezone, saved.every_seconds)
                is distinct from (given.cron, given.timezone, given.every_seconds)
                or saved.retired_at is not null and saved.next_fire_at < now()
            then given.next_fire_at else saved.next_fire_at
        end;
end
$$;
