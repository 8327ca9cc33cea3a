-- The tasks that messages claim to be. Anyone can send to a PGMQ queue, so a batch that cannot
-- be read is halved until the unreadable ones stand alone. They name no task.
create or replace function pgflowq.read_task_messages(leased pgflowq.leased_message[])
returns pgflowq.task_message[]
language plpgsql immutable as $$
declare
    half integer := cardinality(leased) / 2;
begin
    return array(
        select (
            message_id, lease_token, (body ->> 'run_id')::uuid,
            (body -> 'step_id')::integer, coalesce((body -> 'task_index')::integer, 0), claim_token
        )::pgflowq.task_message
        from unnest(leased)
    );
exception when data_exception or feature_not_supported then
    if half = 0 then
        return array[
            (leased[1].message_id, leased[1].lease_token, null, null, null, null)
            ::pgflowq.task_message
        ];
    end if;
    return pgflowq.read_task_messages(leased[:half])
        || pgflowq.read_task_messages(leased[half + 1:]);
end
$$;
