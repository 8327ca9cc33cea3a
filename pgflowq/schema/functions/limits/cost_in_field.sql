-- The cost that a field gives to the task that a message names, or null if it is no number from 0 up.
-- A batch costs the sum of its items, if they have the field. A task from before its step had that
-- cost, and which lacks the field, costs 1.
create or replace function pgflowq.cost_in_field(step pgflowq.steps, limiting pgflowq.steps, body jsonb, field text)
returns double precision
language plpgsql stable as $$
declare
    task constant pgflowq.task_message := (
        pgflowq.read_task_messages(array[(0, 0, 0, body, null)::pgflowq.leased_message])
    )[1];
    costs text[];
begin
    if step.kind = 'map' then
        select array_agg(item #>> string_to_array(field, '.')) into costs
        from pgflowq.run_tasks t, jsonb_array_elements(
            case when step.batch_size is null then jsonb_build_array(t.input) else t.input end
        ) item
        where t.run_id = task.run_id and t.step_id = step.step_id and t.task_index = task.task_index;
    end if;
    if coalesce(num_nonnulls(variadic costs), 0) = 0 then
        costs := array[pgflowq.fields_under(limiting, task.run_id) ->> field];
        if costs[1] is null and limiting.step_id <> step.step_id then
            return 1;
        end if;
    end if;
    if (select bool_and(coalesce(cost ~ '^\d{1,30}(\.\d{1,30})?$', false)) from unnest(costs) cost) then
        return (select sum(cost::double precision) from unnest(costs) cost);
    end if;
    return null;
end
$$;
