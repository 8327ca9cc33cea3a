-- name: find_lost_tasks
select reports::text, leased_queues from pgflowq.find_lost_tasks(%s, make_interval(secs => %s));

-- name: settle_lost_tasks
select pgflowq.settle_lost_tasks(%s::jsonb);

-- name: expire_waits
select pgflowq.expire_waits();

-- name: mend
select pgflowq.resend_missing_messages(), (
    select count(pgflowq.ensure_queue(queue, 'flows')) from unnest(%s::text[]) queue
);
