-- name: payload
select case when pg_column_size(value) <= coalesce(%(largest)s::integer, pg_column_size(value))
    then left(value::text, %(characters)s)
end as text
from (
    select case %(side)s when 'input' then input else output end
    from pgflowq.runs
    where run_id = %(run_id)s and %(step)s::text is null
    union all
    select output
    from pgflowq.step_states
    where run_id = %(run_id)s and step_name = %(step)s
        and %(task)s::integer is null and %(side)s = 'output'
    union all
    select case %(side)s when 'input' then input else output end
    from pgflowq.step_tasks
    where run_id = %(run_id)s and task_index = %(task)s and step_id = (
        select step_id from pgflowq.step_states where run_id = %(run_id)s and step_name = %(step)s
    )
) as payload (value)
where value is not null;

-- name: handler_value
-- These are stored as text, which jsonb would reorder, so they cannot join the union above.
select case when pg_column_size(value) <= coalesce(%(largest)s::integer, pg_column_size(value))
    then left(value::text, %(characters)s)
end as text
from (
    select value from pgflowq.stream_items where run_id = %(run_id)s and item_id = %(item)s
    union all
    select value from pgflowq.checkpoints
    where run_id = %(run_id)s and task_index = %(task)s and name = %(checkpoint)s and step_id = (
        select step_id from pgflowq.step_states where run_id = %(run_id)s and step_name = %(step)s
    )
) as payload
where value is not null
limit 1;
