-- The runs that a handler starts and waits for.

-- Creates a checkpoint's runs of a flow version, one for each of the `inputs`, and returns their first steps.
-- `levels` is how deep that flow nests subflows of its own.
create or replace function pgflowq.create_child_runs(
    checkpoint pgflowq.checkpoints, version integer, levels integer, inputs jsonb
)
returns pgflowq.step_ref[]
language plpgsql as $$
declare
    -- As for subflows, since a cancel recurses for each level.
    deepest constant integer := 128;
    parent constant pgflowq.runs := (select r from pgflowq.runs r where run_id = checkpoint.run_id);
    depth constant integer := (
        with recursive ancestor (run_id) as (
            select parent.run_id
            union all
            select (select parent_run_id from pgflowq.runs where run_id = a.run_id)
            from ancestor a where run_id is not null
        )
        select count(run_id) + levels from ancestor
    );
    children pgflowq.new_run[];
begin
    if depth > deepest then
        perform pgflowq.end_child_runs(checkpoint, 'failed', json_build_object('refusal', format(
            'it would nest runs %s deep, and the limit is %s', depth, deepest
        )));
        return '{}';
    end if;

    children := array(
        select pgflowq.child_of(
            parent, checkpoint.step_id, checkpoint.task_index, checkpoint.name,
            pgflowq.new_run_id(), version, input, null
        )
        from jsonb_array_elements(inputs) input
    );
    update pgflowq.checkpoints
    set remaining_runs = cardinality(children), child_run_ids = array(select run_id from unnest(children))
    where run_id = checkpoint.run_id and step_id = checkpoint.step_id
        and task_index = checkpoint.task_index and name = checkpoint.name;
    return pgflowq.insert_children(children);
end
$$;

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

-- Gives a checkpoint the outputs of its runs, which have all completed.
create or replace function pgflowq.join_child_runs(checkpoint pgflowq.checkpoints)
returns void
language plpgsql as $$
declare
    most_bytes constant integer := (select max_payload_bytes from pgflowq.settings where only_row);
    outputs json;
    bytes bigint;
begin
    select json_agg(output order by place) filter (where bytes_so_far <= most_bytes), max(bytes_so_far)
    into outputs, bytes
    from (
        select place, output, sum(octet_length(output::text)) over (order by place) as bytes_so_far
        from unnest(checkpoint.child_run_ids) with ordinality as child (run_id, place),
            lateral (select output from pgflowq.runs where run_id = child.run_id offset 0) r
    ) in_order;

    if bytes <= most_bytes then
        perform pgflowq.end_child_runs(checkpoint, 'completed', outputs);
    else
        perform pgflowq.end_child_runs(checkpoint, 'failed', json_build_object('refusal', format(
            'the outputs of its runs have %s bytes, and the limit (max_payload_bytes) is %s', bytes, most_bytes
        )));
    end if;
end
$$;

-- Takes up those of a checkpoint's runs that have stopped, now that a retry has come back to it.
create or replace function pgflowq.resume_child_runs(checkpoint pgflowq.checkpoints)
returns void
language plpgsql as $$
declare
    stopped constant uuid[] := array(
        select run_id from pgflowq.runs
        where run_id = any (checkpoint.child_run_ids) and status in ('failed', 'cancelled')
    );
begin
    update pgflowq.checkpoints
    set remaining_runs = (
        select count(*) from pgflowq.runs where run_id = any (checkpoint.child_run_ids) and status <> 'completed'
    )
    where run_id = checkpoint.run_id and step_id = checkpoint.step_id
        and task_index = checkpoint.task_index and name = checkpoint.name
    returning * into checkpoint;

    if checkpoint.remaining_runs = 0 then
        perform pgflowq.join_child_runs(checkpoint);
    else
        perform pgflowq.reset_runs(stopped);
        perform pgflowq.resume_runs(stopped);
    end if;
end
$$;

-- Records how a checkpoint of the kind `runs` has ended. The `result` of one that has failed describes the
-- run that stopped, or is an object whose `refusal` says which limit it passed.
create or replace function pgflowq.end_child_runs(checkpoint pgflowq.checkpoints, new_status text, result json)
returns void
language plpgsql as $$
begin
    update pgflowq.checkpoints set status = new_status, value = result, finished_at = clock_timestamp()
    where run_id = checkpoint.run_id and step_id = checkpoint.step_id
        and task_index = checkpoint.task_index and name = checkpoint.name;
end
$$;
