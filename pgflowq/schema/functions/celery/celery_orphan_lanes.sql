-- The lanes that hold messages for transient queues that are gone.
create or replace function pgflowq.celery_orphan_lanes()
returns setof text
language plpgsql as $$
declare
    lanes text[];
begin
    -- The lanes are read first: a queue is committed before anything is sent to it.
    select array_agg(lane) into lanes from pgflowq.waiting_lanes('pgflowq.transient');
    return query
    select lane from unnest(lanes) lane
    where not exists (
        select from pgflowq.celery_queues
        where transient_id = any (array[substring(lane from '^([0-9]{1,18}):')::bigint])
    ) and lane <> '';
end
$$;
