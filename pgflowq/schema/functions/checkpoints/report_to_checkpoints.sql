-- Counts child runs that have just ended off their checkpoints. The first that did not complete fails its
-- checkpoint, and the others are cancelled. The caller holds their families' locks.
create or replace function pgflowq.report_to_checkpoints(run_ids uuid[])
returns void
language plpgsql as $$
declare
    ended record;
    checkpoint pgflowq.checkpoints;
    tasks pgflowq.task_ref[];
begin
    for ended in
        select parent_run_id, parent_step_id, parent_task_index, parent_checkpoint,
            count(*) filter (where status = 'completed') as completed,
            (array_agg(json_build_object(
                'run_id', run_id, 'status', status, 'flow', flow_name, 'step', failed_step, 'error', error,
                'traceback', traceback
            ) order by finished_at) filter (where status <> 'completed'))[1] as failure
        from pgflowq.runs
        where run_id = any (run_ids) and parent_checkpoint is not null and finished_at is not null
        group by 1, 2, 3, 4
    loop
        update pgflowq.checkpoints set remaining_runs = remaining_runs - ended.completed
        where run_id = ended.parent_run_id and step_id = ended.parent_step_id
            and task_index = ended.parent_task_index and name = ended.parent_checkpoint collate "C"
            and status = 'started'
        returning * into checkpoint;
        continue when not found or checkpoint.remaining_runs > 0 and ended.failure is null;

        if ended.failure is null then
            perform pgflowq.join_child_runs(checkpoint);
        else
            perform pgflowq.end_child_runs(checkpoint, 'failed', ended.failure);
            perform pgflowq.stop_runs(array(
                select (unnest(checkpoint.child_run_ids), 'cancelled', null, null, null)::pgflowq.run_stop
            ));
        end if;
        tasks := tasks || (checkpoint.run_id, checkpoint.step_id, checkpoint.task_index)::pgflowq.task_ref;
    end loop;
    if tasks is not null then
        perform pgflowq.wake_tasks(tasks);
    end if;
end
$$;
