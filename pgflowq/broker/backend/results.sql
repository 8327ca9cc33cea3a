-- name: store
select pgflowq.celery_store_result(%s, %s, %s, %s, %s, %s, %s, %s, %s);

-- name: read
select * from pgflowq.celery_read_results(%s);

-- name: forget
select pgflowq.celery_forget_result(%s);
