-- Sets the deadlines of steps that wait for a signal, and ends those whose signal came early.
create or replace function pgflowq.start_waits(waits pgflowq.step_ref[])
returns pgflowq.step_ending[]
language plpgsql as $$
begin
    perform pgflowq.outdate_snapshots(array(select run_id from unnest(waits)));
    update pgflowq.run_steps s
    set expires_at = clock_timestamp()
        + (select timeout from pgflowq.steps where step_id = s.step_id) * interval '1s'
    from unnest(waits) w
    where s.run_id = any (array[w.run_id]) and s.step_id = w.step_id;

    return array(
        select (w.run_id, w.step_id, 'completed', early.payload, null, null, null, false)
            ::pgflowq.step_ending
        from unnest(waits) w, lateral (
            select payload from pgflowq.signals
            where run_id = w.run_id and step_id = w.step_id offset 0
        ) early
    );
end
$$;
