-- Takes over the expired leases of queues, and returns the reports that settle their tasks. That
-- is left to another transaction, since this one has locked messages before runs. If it never
-- comes, the leases expire again. Also returns the queues that still have leases to watch,
-- and for each queue whose search was dear, the seconds for which to leave it alone.
create or replace function pgflowq.find_lost_tasks(
    queues text[], lease interval, own_environment text default null,
    out reports jsonb, out leased_queues text[], out pauses jsonb
)
language plpgsql security definer as $$
declare
    queue text;
    expires_at timestamptz;
    pause interval;
    lost jsonb;
    others pgflowq.task_message[];
begin
    reports := '[]';
    leased_queues := '{}';
    pauses := '{}';
    foreach queue in array queues loop
        select * into expires_at, pause from pgflowq.next_lease_expiry(queue);
        if pause is not null and (expires_at <= clock_timestamp()) is not true then
            pauses := pauses || jsonb_build_object(queue, extract(epoch from pause));
        end if;
        continue when expires_at is null;
        leased_queues := leased_queues || queue;
        continue when expires_at > clock_timestamp();

        select
            jsonb_agg(jsonb_build_object(
                'run_id', m.run_id, 'step_id', m.step_id, 'task_index', m.task_index,
                'token', t.token, 'outcome', 'lost', 'error', 'its worker was lost'
            )) filter (where t.token is not null),
            array_agg(m) filter (where t.token is null)
        into lost, others
        from unnest(pgflowq.read_task_messages(array(
            select e from pgflowq.lease_expired(queue, 5000, lease, own_environment) e
        ))) m left join lateral (
            select case when is_embedded then m.claim_token else token end as token
            from pgflowq.unfinished_tasks
            where run_id = m.run_id and step_id = m.step_id and task_index = m.task_index
                and queue_name = queue and message_id = m.message_id
            offset 0
        ) t on true;

        reports := reports || coalesce(lost, '[]');
        perform pgflowq.return_messages(queue, others);
    end loop;
end
$$;
