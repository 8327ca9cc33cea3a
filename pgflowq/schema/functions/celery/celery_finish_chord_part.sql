-- Records a chord member's outcome, once however often it is delivered. If the chord is then
-- complete and has not fired, returns the outcomes of all its members in order.
create or replace function pgflowq.celery_finish_chord_part(
    chord text, part_index integer, encoded bytea, life interval,
    task text, queue text, message bigint, token integer
)
returns setof bytea
language plpgsql security definer as $$
declare
    counts pgflowq.celery_chords;
begin
    if queue is not null and pgflowq.celery_is_superseded(task, queue, message, token) then
        return;
    end if;
    -- The expiry changes only once a minute, so most updates need not touch its index. The upsert
    -- also locks the chord's row, so that its members are counted one at a time.
    insert into pgflowq.celery_chords as c (chord_key, expires_at)
    values (chord, coalesce(date_trunc('minute', now()) + interval '1 minute' + life, 'infinity'))
    on conflict (chord_key) do update set expires_at = excluded.expires_at where not c.fired
    returning * into counts;
    if not found then
        return;
    end if;

    insert into pgflowq.celery_chord_parts (chord_key, group_index, task_id, value)
    values (chord, coalesce(part_index, 2147483647), task, encoded)
    on conflict do nothing;
    if found then
        update pgflowq.celery_chords set finished = finished + 1 where chord_key = chord
        returning * into counts;
    end if;

    if counts.finished = counts.size + counts.added then
        return query
        select value from pgflowq.celery_chord_parts
        where chord_key = chord
        order by group_index, task_id;
    end if;
end
$$;
