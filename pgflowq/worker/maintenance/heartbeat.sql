-- name: beat
select pgflowq.heartbeat(%s::jsonb, make_interval(secs => %s), %s::bigint[]);
