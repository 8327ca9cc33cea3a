-- Frees the keys of runs that have ended, and lets the next run of each lane go.
create or replace function pgflowq.release_keys(run_ids uuid[])
returns void
language plpgsql as $$
declare
    released pgflowq.keyed_runs[];
begin
    with gone as (delete from pgflowq.keyed_runs k where run_id = any (run_ids) returning k)
    select array_agg(k) into released from gone;
    if released is not null then
        perform pgflowq.add_run_turns(released);
    end if;
end
$$;
