-- Records what a pass has found as it ended. The write's `value` is an object with three arrays of names:
--   unreached   Stored checkpoints that the pass did not reach.
--   reached     Those that an earlier pass did not reach, and this one did.
--   taken_back  Timeouts of functions that have failed the attempt, and which the next one counts anew.
create or replace function pgflowq.review_pass(review pgflowq.handler_write)
returns void
language plpgsql as $$
begin
    delete from pgflowq.checkpoints
    where run_id = review.run_id and step_id = review.step_id and task_index = review.task_index
        and name = any (array(select json_array_elements_text(review.value -> 'taken_back')));

    delete from pgflowq.unreached_checkpoints
    where run_id = review.run_id and step_id = review.step_id and task_index = review.task_index
        and name = any (array(select json_array_elements_text(review.value -> 'reached')));

    insert into pgflowq.unreached_checkpoints
    select run_id, step_id, task_index, name from pgflowq.checkpoints
    where run_id = review.run_id and step_id = review.step_id and task_index = review.task_index
        and name = any (array(select json_array_elements_text(review.value -> 'unreached')))
    for key share skip locked
    on conflict do nothing;
end
$$;
