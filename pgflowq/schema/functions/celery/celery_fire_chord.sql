-- Claims the right to send a complete chord's callback, or to fail it. The caller sends it before it
-- commits, so the claim of one that dies on the way is rolled back. The row stays a day to turn duplicates
-- away. A chord that has failed keeps its parts for its failure's `life`, since a replay may open it again.
create or replace function pgflowq.celery_fire_chord(chord text, has_failed boolean, life interval)
returns boolean
language plpgsql security definer as $$
begin
    perform set_config('idle_in_transaction_session_timeout', '1min', true);
    update pgflowq.celery_chords
    set fired = true,
        expires_at = greatest(
            now() + interval '1 day', case when has_failed then coalesce(now() + life, 'infinity') end
        )
    where chord_key = chord and not fired and finished >= size + added;
    if not found then
        return false;
    end if;
    if not has_failed then
        delete from pgflowq.celery_chord_parts where chord_key = chord;
    end if;
    return true;
end
$$;
