-- Gives a turn now to lanes that wait for these limits and keys, each as `name:key`. The caller holds
-- the limits' locks. Waking only the first few keeps one freed permit from stirring thousands of lanes.
create or replace function pgflowq.wake_held_lanes(holders text[], most_of_each integer default null)
returns void
language plpgsql as $$
declare
    batch record;
begin
    for batch in
        with woken as (
            delete from pgflowq.turns where ctid = any (array(
                select t.ctid from unnest(holders) holder, lateral (
                    select ctid from pgflowq.turns where held_by = holder order by due_at limit most_of_each
                ) t
            ))
            returning queue_name, lane
        )
        select queue_name, array_agg(lane) as lanes from woken group by queue_name
    loop
        perform pgflowq.add_turns(batch.queue_name, batch.lanes);
    end loop;
end
$$;
