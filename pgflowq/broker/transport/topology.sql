-- name: declare_queue
select pgflowq.celery_declare_queue(%s, %s);

-- name: hold_queue
select transient, created, pgflowq.celery_channel(%(queue)s, transient)
from pgflowq.celery_hold_queue(%(queue)s, %(holder)s, %(lifetime)s, %(ttl)s);

-- name: find_queue
select transient_id is not null, message_ttl, pgflowq.celery_channel(queue, transient_id is not null)
from pgflowq.celery_routes('', %s);

-- name: queue_length
select pgflowq.celery_queue_length(%s);

-- name: purge_queue
select pgflowq.celery_purge_queue(%s, %s);

-- name: declare_exchange
select pgflowq.celery_declare_exchange(%s, %s, %s);

-- name: exchange_kind
select pgflowq.celery_exchange_kind(%s);

-- name: delete_exchange
select pgflowq.celery_delete_exchange(%s);

-- name: bind
select pgflowq.celery_bind(%s, %s, %s, %s);
