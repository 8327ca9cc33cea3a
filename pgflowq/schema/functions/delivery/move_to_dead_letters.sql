-- Moves leased messages out of their queue, each with the reason why.
create or replace function pgflowq.move_to_dead_letters(
    queue text, message_ids bigint[], lease_tokens integer[], reasons text[]
)
returns void
language plpgsql security definer as $$
begin
    execute format(
        $move$
        with removed as (
            delete from %s m
            using unnest($1, $2, $3) as s (message_id, lease_token, reason)
            where m.msg_id = any (array[s.message_id]) and m.read_ct = s.lease_token
            returning m.msg_id, m.message, m.headers - 'leased' - 'lost', s.reason
        )
        insert into pgflowq.dead_letters (queue_name, message_id, body, headers, reason)
        select $4, * from removed
        $move$,
        pgflowq.queue_table(queue)
    ) using message_ids, lease_tokens, reasons, queue;
end
$$;
