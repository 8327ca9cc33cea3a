-- Copies the events of these runs themselves, and of these steps, before a retry rewrites the rows that give them.
create or replace function pgflowq.keep_events(run_ids uuid[], steps pgflowq.step_ref[])
returns void
language plpgsql as $$
begin
    insert into pgflowq.past_events
    select e.* from unnest(run_ids) run, lateral (select * from pgflowq.events where run_id = run offset 0) e
    where e.step_name is null or (e.run_id, e.step_name) in (
        select s.run_id, (select step_name from pgflowq.steps where step_id = s.step_id) from unnest(steps) s
    )
    on conflict do nothing;
end
$$;
