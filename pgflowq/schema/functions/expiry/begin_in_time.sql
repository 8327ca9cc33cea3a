-- Notes that the runs of these leased messages have begun, so that they cannot expire any more. Returns the
-- messages that may be claimed. The others go back, for expire_runs to withdraw. It never waits.
create or replace function pgflowq.begin_in_time(queue text, messages pgflowq.task_message[])
returns pgflowq.task_message[]
language plpgsql as $$
declare
    root_ids constant uuid[] := array(
        select (select coalesce(root_run_id, run_id) from pgflowq.runs where run_id = m.run_id)
        from unnest(messages) m
    );
    in_time pgflowq.task_message[];
    others pgflowq.task_message[];
begin
    delete from pgflowq.expiring_runs where run_id = any (array(
        select run_id from pgflowq.expiring_runs
        where run_id = any (root_ids) and expires_at > clock_timestamp()
        for update skip locked
    ));
    select coalesce(array_agg(message) filter (where e.run_id is null), '{}'),
        array_agg(message) filter (where e.run_id is not null)
    into in_time, others
    from (select unnest(messages), unnest(root_ids)) as pair (message, root_id)
        left join lateral (select run_id from pgflowq.expiring_runs where run_id = root_id offset 0) e on true;
    if others is not null then
        perform pgflowq.return_messages(queue, others);
    end if;
    return in_time;
end
$$;
