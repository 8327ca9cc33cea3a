-- Moves runs that are about to be retried, and those of their subflows and child runs that have stopped, to
-- versions with the same steps and other options. `versions` is an array of objects with a `version_id`, an
-- `environment` and the `new_version_id` for runs that have those two.
--
-- A subflow whose failure handler is still going stays where it is, since a message names its task's step.
create or replace function pgflowq.move_to_versions(root_ids uuid[], versions jsonb)
returns void
language plpgsql as $$
declare
    batch record;
    step_table text;
begin
    for batch in
        select v.new_version_id, array_agg(r.run_id) as run_ids, (
            select jsonb_object_agg(old.step_id, new.step_id)
            from pgflowq.steps old join pgflowq.steps new using (step_name)
            where old.version_id = v.version_id and new.version_id = v.new_version_id
        ) as new_ids
        from pgflowq.runs r,
            jsonb_to_recordset(versions) v (version_id integer, environment text, new_version_id integer)
        where r.run_id = any (pgflowq.with_descendants(root_ids)) and r.status in ('failed', 'cancelled')
            and r.version_id = v.version_id and r.environment is not distinct from v.environment
            and (r.root_run_id is null or not exists (
                select from pgflowq.run_steps where run_id = r.run_id and finished_at is null offset 0
            ))
        group by v.version_id, v.new_version_id
    loop
        foreach step_table in array
            '{run_steps, run_tasks, item_packs, failed_attempts, signals, checkpoints, stream_items}'::text[]
        loop
            execute format(
                'update pgflowq.%I set step_id = ($2 -> step_id::text)::integer where run_id = any ($1)', step_table
            ) using batch.run_ids, batch.new_ids;
        end loop;
        update pgflowq.runs set parent_step_id = (batch.new_ids -> parent_step_id::text)::integer
        where root_run_id = any (root_ids) and (parent_run_id in (select unnest(batch.run_ids))) is true;
        update pgflowq.runs
        set version_id = batch.new_version_id, task_step_id = (batch.new_ids -> task_step_id::text)::integer
        where run_id = any (batch.run_ids);
    end loop;
end
$$;
