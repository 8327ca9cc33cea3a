-- name: take
select * from pgflowq.celery_take_from(%s, %s, %s, %s, %s, %s);

-- name: settle
select pgflowq.celery_settle(%s);

-- name: recover
select pgflowq.celery_recover(%s, %s);

-- name: adopt
select pgflowq.celery_adopt(%s, %s, %s);
