-- Returns the release that a run was started under or, failing that, the newest one whose commit
-- has run any of its tasks. Tasks name their worker anyway, so starting and running pay nothing for this.
create or replace function pgflowq.release_of_run(run uuid)
returns bigint
language plpgsql stable security definer as $$
declare
    most_tasks constant integer := 1000;  -- A map may have a million.
    this_run record;
begin
    select release_id, flow_name, environment into this_run from pgflowq.runs where run_id = run;
    if this_run.release_id is not null
        or not exists (select from pgflowq.release_flows where flow_name = this_run.flow_name)
    then
        return this_run.release_id;
    end if;
    return (
        select max(r.release_id)
        from (
            select distinct worker_id
            from (select worker_id from pgflowq.step_tasks where run_id = run limit most_tasks) t
        ) served
        join pgflowq.release_workers using (worker_id)
        join pgflowq.releases r using (git_commit)
        join pgflowq.release_flows f using (release_id)
        where f.flow_name = this_run.flow_name and coalesce(r.environment = this_run.environment, true)
    );
end
$$;
