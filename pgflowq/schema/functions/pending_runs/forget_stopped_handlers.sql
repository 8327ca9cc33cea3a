-- Lets go of the lanes that await_handlers has held for these claims, whose workers have reported.
create or replace function pgflowq.forget_stopped_handlers(tokens bigint[])
returns void
language plpgsql as $$
declare
    lanes text[];
begin
    with gone as (delete from pgflowq.stopping_handlers where token = any (tokens) returning lane)
    select array_agg(distinct lane) into lanes from gone;
    if lanes is not null then
        -- A lane that is empty needs one too, to end the turn that was kept for a lost worker.
        perform pgflowq.add_turns('', lanes);
        perform pgflowq.notify_at_commit(pgflowq.queue_table(next_run.queue_name))
        from unnest(lanes) as l (lane), lateral (
            select queue_name from pgflowq.keyed_runs k where k.lane = l.lane order by place limit 1
        ) next_run
        where next_run.queue_name is not null;
    end if;
end
$$;
