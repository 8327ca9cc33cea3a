-- Records a sign-out where every dashboard process sees it, and deletes those of expired cookies.
create or replace function pgflowq.end_dashboard_session(session text, expiry timestamptz)
returns void
language plpgsql security definer as $$
begin
    insert into pgflowq.ended_dashboard_sessions values (session, expiry) on conflict do nothing;

    -- A dashboard checks expiry by its own clock, which may be behind, so a day is added.
    delete from pgflowq.ended_dashboard_sessions where session_id = any (array(
        select session_id from pgflowq.ended_dashboard_sessions
        where expires_at < now() - interval '1 day'
        for update skip locked
    ));
end
$$;
