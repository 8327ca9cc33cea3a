-- Locks messages, and returns the claim that each holds, in order. One that is waiting or missing
-- has an empty claim.
create or replace function pgflowq.lock_claims(queue text, message_ids bigint[])
returns pgflowq.claim[]
language plpgsql as $$
declare
    claims pgflowq.claim[];
begin
    if to_regclass(pgflowq.queue_table(queue)) is not null then
        execute format(
            $claims$
            select array_agg(pgflowq.claim_in(m.headers) order by wanted.ordinality)
            from unnest($1) with ordinality as wanted (message_id) left join lateral (
                select headers from %s where msg_id = wanted.message_id for update
            ) m on true
            $claims$,
            pgflowq.queue_table(queue)
        ) into claims using message_ids;
    end if;
    return claims;
end
$$;
