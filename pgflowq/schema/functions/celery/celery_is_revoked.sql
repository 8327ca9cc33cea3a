-- Whether a stored revoke names a message's task, by its id or by one of its stamps. A revoke's
-- value begins with its sender's global_keyprefix, unless it is as old as a message that add_key_prefix has moved.
create or replace function pgflowq.celery_is_revoked(store text, message_id bigint, body jsonb)
returns boolean
language plpgsql as $$
declare
    stamps jsonb := body #> '{headers,stamps}';
    prefix text := coalesce(body ->> 'keyprefix', '');
    earlier_prefix text := case when body -> 'adopted' is not null then '' end;
    revoked_before timestamptz;
    sent_at timestamptz;
begin
    select max(r.sent_before) into revoked_before
    from (
        select '', coalesce(body #>> '{headers,id}', body #>> '{properties,correlation_id}')
        union all
        select key, item #>> '{}'
        from jsonb_each(case jsonb_typeof(stamps) when 'object' then stamps end),
            jsonb_array_elements('[]' || value) item
    ) as marks (stamp, value)
    -- `= any (array[...])` cannot be hashed, so each stamp is looked up in the index.
    join pgflowq.celery_revokes r
        on r.stamp = any (array[marks.stamp])
        and r.value = any (array[prefix || marks.value, earlier_prefix || marks.value]);
    if revoked_before is null then
        return false;
    end if;

    execute format('select enqueued_at from %s where msg_id = $1', pgflowq.queue_table(store))
    into sent_at using message_id;
    return sent_at < revoked_before;
end
$$;
