-- The first `most` of the runs that a pending run waits for, in order.
create or replace function pgflowq.runs_ahead(entry pgflowq.keyed_runs, most integer)
returns uuid[]
language plpgsql as $$
begin
    return array(
        select run_id from unnest(entry.lane || entry.other_lanes) as l (lane), lateral (
            select run_id, 0 as place from pgflowq.stopping_handlers
            where lane = l.lane and expires_at > clock_timestamp()
            union all
            (
                select run_id, place from pgflowq.keyed_runs
                where lane = l.lane and place < entry.place order by place limit most
            )
        ) ahead
        group by run_id order by min(place) limit most
    );
end
$$;
