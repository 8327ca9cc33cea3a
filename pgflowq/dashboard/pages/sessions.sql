-- name: has_ended
select exists (select from pgflowq.ended_dashboard_sessions where session_id = %s);

-- name: end
select pgflowq.end_dashboard_session(%s, to_timestamp(%s));
