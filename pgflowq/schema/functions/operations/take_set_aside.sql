-- Removes a batch of a queue's dead letters with ids of at most `up_to`, and returns their number.
-- With `replay` they are sent to the back of the queue, and without it they are discarded. `ids`
-- selects among them, and null selects all.
create or replace function pgflowq.take_set_aside(
    queue text, ids bigint[], up_to bigint, replay boolean, batch_size integer
)
returns integer
language plpgsql security definer as $$
declare
    bodies jsonb[];
    lanes text[];
begin
    with taken as (
        delete from pgflowq.set_aside
        where set_aside_id = any (array(
            select set_aside_id from pgflowq.set_aside
            where queue_name = queue and set_aside_id <= up_to
                and (ids is null or set_aside_id = any (ids))
            order by queue_name, set_aside_id
            limit batch_size
            for update skip locked
        ))
        returning *
    )
    select array_agg(case when replay then body end order by set_aside_id),
        array_agg(
            -- The `suspect` lane is served first, which a replayed message should not be.
            coalesce(nullif(coalesce(headers ->> 'first_lane', headers ->> 'lane'), 'suspect'), '')
            order by set_aside_id
        )
    into bodies, lanes
    from taken;

    if replay and lanes is not null then
        perform pgflowq.send_messages(queue, bodies, lanes, null);
    end if;
    return coalesce(cardinality(lanes), 0);
end
$$;
