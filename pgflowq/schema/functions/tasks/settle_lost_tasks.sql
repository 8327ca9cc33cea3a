-- Settles the reports of find_lost_tasks, and returns how many tasks that recovered. Those of a
-- run that stays locked are left out, and are found again when their new lease ends.
create or replace function pgflowq.settle_lost_tasks(batch jsonb)
returns integer
language plpgsql security definer as $$
declare
    locked uuid[] := pgflowq.try_lock_runs(array(
        select distinct (report ->> 'run_id')::uuid from jsonb_array_elements(batch) report
    ));
    reports jsonb := (
        select jsonb_agg(report) from jsonb_array_elements(batch) report
        where (report ->> 'run_id')::uuid = any (locked)
    );
begin
    if reports is null then
        return 0;
    end if;
    return (select count(*) from pgflowq.settle_tasks(reports));
end
$$;
