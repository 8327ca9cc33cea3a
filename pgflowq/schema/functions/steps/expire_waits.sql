-- Ends a batch of the steps whose signal did not come in time, and returns how many. It passes
-- over runs that stay locked, however many of them are first in line.
create or replace function pgflowq.expire_waits()
returns integer
language plpgsql security definer as $$
declare
    overdue pgflowq.step_ref[];
    run_ids uuid[];
    locked uuid[];
    passed_over uuid[] := '{}';
begin
    loop
        select array_agg((run_id, step_id)::pgflowq.step_ref), array_agg(run_id)
        into overdue, run_ids
        from (
            select run_id, step_id from pgflowq.run_steps
            where expires_at <= now() and run_id <> all (passed_over)
            order by expires_at limit 500
        ) first_in_line;
        if overdue is null then
            return 0;
        end if;
        locked := pgflowq.try_lock_runs(run_ids);
        exit when cardinality(locked) > 0;
        passed_over := passed_over || run_ids;
    end loop;

    overdue := array(select w from unnest(overdue) w where w.run_id = any (locked));
    perform pgflowq.advance_runs(array(
        select pgflowq.ending_by_mode(
            w.run_id, w.step_id, d.when_exhausted, 'handler_failed',
            format('no signal came within %s s', d.timeout)
        )
        from unnest(overdue) w,
            lateral (select * from pgflowq.steps where step_id = w.step_id offset 0) d
        where now() >= (
            select expires_at from pgflowq.run_steps
            where run_id = w.run_id and step_id = w.step_id
        )
    ));
    return cardinality(overdue);
end
$$;
