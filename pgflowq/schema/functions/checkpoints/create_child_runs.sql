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
