-- Sets how many members a chord was sent with, or counts one that a member has added. A chord
-- that has fired and is given a size is being sent again, and starts over.
create or replace function pgflowq.celery_size_chord(
    chord text, members integer, newly_added integer, life interval
)
returns void
language plpgsql security definer as $$
begin
    delete from pgflowq.celery_chords where chord_key = chord and fired and members is not null;
    insert into pgflowq.celery_chords as c (chord_key, size, added, expires_at)
    values (chord, members, newly_added, coalesce(now() + life, 'infinity'))
    on conflict (chord_key) do update
    set size = coalesce(members, c.size), added = c.added + newly_added,
        expires_at = excluded.expires_at;
end
$$;
