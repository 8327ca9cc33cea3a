-- celery_take_from for one queue, as workers of schema version 5 call it. With no message to give,
-- it returns one row that says how long until one is due, if ever.
create or replace function pgflowq.celery_take(
    settlements jsonb, queue text, wanted integer, lease_seconds float8,
    highest_first boolean, takes_suspect boolean
)
returns table (
    store text, message_id bigint, lease_token integer, lost_leases integer, body text,
    expired boolean, revoked boolean, due_in float8
)
language plpgsql security definer as $$
begin
    return query
    with taken as (
        select * from pgflowq.celery_take_from(
            settlements, array[queue], wanted, lease_seconds, highest_first, takes_suspect
        )
    )
    select t.store, t.message_id, t.lease_token, t.lost_leases, t.body, t.expired, t.revoked, t.due_in
    from taken t
    where t.message_id is not null
    union all
    select null, null, null, null, null, null, null, min(t.due_in)
    from taken t
    having count(t.message_id) = 0;
end
$$;
