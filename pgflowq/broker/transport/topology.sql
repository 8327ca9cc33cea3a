-- name: hold_queue
select transient, created, pgflowq.celery_channel(%s, transient)
from pgflowq.celery_hold_queue(%s, %s, %s, %s);

-- name: find_queue
select transient_id is not null, message_ttl, pgflowq.celery_channel(queue, transient_id is not null)
from pgflowq.celery_routes('', %s);
