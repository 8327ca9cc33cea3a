-- Of leased messages that their worker has left behind, deletes those that celery_mark_begun has marked.
create or replace function pgflowq.celery_delete_begun(store text, message_ids bigint[], lease_tokens integer[])
returns void
language plpgsql as $$
begin
    execute format(
        $delete$
        delete from %s m
        using unnest($1, $2) as d (message_id, lease_token)
        where m.msg_id = any (array[d.message_id]) and m.read_ct = d.lease_token
            and m.headers ->> 'leased' = 'begun'
        $delete$,
        pgflowq.queue_table(store)
    ) using message_ids, lease_tokens;
end
$$;
