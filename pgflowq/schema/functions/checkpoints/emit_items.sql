-- Adds items to their runs' streams, and returns those that it could not. See write_for_handlers.
create or replace function pgflowq.emit_items(items pgflowq.handler_write[], is_resent boolean)
returns table (request integer, outcome text)
language plpgsql as $$
#variable_conflict use_column
declare
    most_items constant integer := 1000000;
    locked constant uuid[] := array(
        select run_id from pgflowq.runs where run_id = any (array(select run_id from unnest(items)))
        for no key update skip locked
    );
begin
    return query
    with numbered as materialized (
        select i.*, (i.run_id in (select unnest(locked))) as is_locked,
            row_number() over (partition by i.run_id order by i.ordinality) + coalesce(
                (select max(item_id) from pgflowq.stream_items where run_id = i.run_id), 0
            ) as item_id
        from unnest(items) with ordinality i
        where not is_resent or not exists (
            select from pgflowq.stream_items
            where run_id = i.run_id and step_id = i.step_id and task_index = i.task_index
                and token = i.token and serial = i.serial
            offset 0
        )
    ),
    inserted as (
        insert into pgflowq.stream_items
            (run_id, item_id, step_id, task_index, attempt, token, serial, checkpoint, is_first, value)
        select run_id, item_id, step_id, task_index, attempt, token, serial, inside[cardinality(inside)], is_first,
            coalesce(value, 'null')
        from numbered where is_locked and item_id <= most_items
    )
    select request, case when is_locked then 'full' else 'busy' end
    from numbered where not is_locked or item_id > most_items;
    perform pgflowq.notify_at_commit('pgflowq_steps');
end
$$;
