-- The lane in which a waiting task of `step` belongs under the limits of the step `limiting`. If that is
-- another step, the lane's name says whose keys it has, as `:keys=id`.
create or replace function pgflowq.lane_under(limiting pgflowq.steps, step pgflowq.steps, lane text, body jsonb)
returns text
language plpgsql stable as $$
declare
    task constant pgflowq.task_message := (
        pgflowq.read_task_messages(array[(0, 0, 0, body, null)::pgflowq.leased_message])
    )[1];
    item jsonb;
begin
    if step.kind = 'map' and step.batch_size is null then
        select input into item from pgflowq.run_tasks
        where run_id = task.run_id and step_id = step.step_id and task_index = task.task_index;
    end if;
    return pgflowq.lane_with_keys(
        regexp_replace(
            split_part(lane, E'\t', -1), '(:keys=\d+)?(:solo)?$',
            coalesce(':keys=' || nullif(limiting.step_id, step.step_id), '') || '\2'
        ),
        limiting.lane_keys, pgflowq.fields_under(limiting, task.run_id), item
    );
end
$$;
