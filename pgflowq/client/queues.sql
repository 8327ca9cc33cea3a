-- name: create
select count(pgflowq.ensure_queue(queue, 'flows')) from unnest(%s::text[]) queue;
