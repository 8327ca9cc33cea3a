-- Claims the right to send a chord's callback. The caller sends it before it commits, so the
-- claim of one that dies on the way is rolled back. The row stays a day to turn duplicates away.
create or replace function pgflowq.celery_fire_chord(chord text)
returns boolean
language plpgsql security definer as $$
begin
    perform set_config('idle_in_transaction_session_timeout', '1min', true);
    update pgflowq.celery_chords set fired = true, expires_at = now() + interval '1 day'
    where chord_key = chord and not fired;
    if not found then
        return false;
    end if;
    delete from pgflowq.celery_chord_parts where chord_key = chord;
    return true;
end
$$;
