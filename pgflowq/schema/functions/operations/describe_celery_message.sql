-- What an operator may see of a Celery message, or null if it is gone. The arguments are those of
-- `argsrepr` and `kwargsrepr`, never the body's. Anyone can write to a queue, so each text is cut short.
create or replace function pgflowq.describe_celery_message(queue text, message_id bigint)
returns jsonb
language plpgsql security definer as $$
declare
    body jsonb;
    state text;
    sent_at timestamptz;
    head jsonb;
begin
    if queue not in (select pgflowq.celery_task_queues()) then
        return null;
    end if;
    execute format(
        $message$
        select message, enqueued_at, case
            when headers -> 'leased' is not null then 'reserved' when vt > now() then 'scheduled' else 'waiting'
        end
        from %s where msg_id = $1
        $message$,
        pgflowq.queue_table(queue)
    ) into body, sent_at, state using message_id;
    if state is null then
        return null;
    end if;
    head := body -> 'headers';
    return jsonb_build_object(
        'state', state, 'queue', queue, 'message_id', message_id, 'since', sent_at,
        'task_id', left(coalesce(head ->> 'id', body #>> '{properties,correlation_id}'), 1024),
        'name', left(head ->> 'task', 1024), 'eta', left(head ->> 'eta', 64),
        'args', left(head ->> 'argsrepr', 1024), 'kwargs', left(head ->> 'kwargsrepr', 1024),
        'retries', left(head ->> 'retries', 20), 'key_prefix', left(coalesce(body ->> 'keyprefix', ''), 1024),
        'is_revoked', pgflowq.celery_is_revoked(queue, message_id, body)
    );
end
$$;
