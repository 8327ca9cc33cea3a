-- Gives steps a row, as `created`, unless they have one. A step needs none until something happens
-- to it. The caller holds the runs' locks.
create or replace function pgflowq.store_steps(steps pgflowq.step_ref[])
returns void
language plpgsql as $$
begin
    insert into pgflowq.run_steps (run_id, step_id, remaining_deps)
    select s.run_id, s.step_id,
        (select cardinality(depends_on) from pgflowq.steps where step_id = s.step_id)
    from unnest(steps) s
    where not exists (
        select from pgflowq.run_steps where run_id = s.run_id and step_id = s.step_id offset 0
    )
    on conflict do nothing;
end
$$;
