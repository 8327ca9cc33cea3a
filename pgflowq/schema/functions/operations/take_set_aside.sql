-- Removes a batch of a queue's dead letters with ids of at most `up_to`, and returns their number.
-- With `replay` they are sent to the back of the queue and their failures are taken back. Without it
-- they are discarded. `ids` selects among them, and null selects all.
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
        delete from pgflowq.dead_letters
        where dead_letter_id = any (array(
            select dead_letter_id from pgflowq.dead_letters
            where queue_name = queue and dead_letter_id <= up_to
                and (ids is null or dead_letter_id = any (ids))
            order by queue_name, dead_letter_id
            limit batch_size
            for update skip locked
        ))
        returning *
    )
    select array_agg(case when replay then body end order by dead_letter_id),
        array_agg(
            -- The `suspect` lane is served first, which a replayed message should not be.
            coalesce(nullif(coalesce(headers ->> 'first_lane', headers ->> 'lane'), 'suspect'), '')
            order by dead_letter_id
        )
    into bodies, lanes
    from taken;

    if replay and lanes is not null then
        perform pgflowq.celery_undo_failures(array(
            select coalesce(body #>> '{headers,id}', body #>> '{properties,correlation_id}') from unnest(bodies) body
        ));
        perform pgflowq.send_messages(queue, bodies, lanes, null);
    end if;
    return coalesce(cardinality(lanes), 0);
end
$$;
