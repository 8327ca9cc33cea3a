-- name: payload
select pgflowq.task_payload(%s, %s, %s, %s, %s);
