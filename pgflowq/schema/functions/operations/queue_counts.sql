-- Counts each queue's due, delayed, held and running work and its dead letters. The two conditions on
-- `leased` match the queue's two partial indexes, so the messages' bodies are never read. A queue
-- whose table has been dropped counts as empty.
--
-- `held` is work that more workers would not start, so it counts in neither `depth` nor `oldest_age`:
-- the due tasks of a paused limit or of a key that a limit holds back, and pending runs. A pending run
-- whose turn has come only needs a worker, and so counts as a due message does.
create or replace function pgflowq.queue_counts()
returns table (
    name text, kind text, paused boolean, depth bigint, delayed bigint, running bigint,
    oldest_age double precision, dead_letters bigint, held bigint
)
language plpgsql security definer as $$
declare
    paused_steps constant integer[] := array(
        select s.step_id from pgflowq.limits l join pgflowq.step_limits s using (limit_name)
        where l.paused_until > clock_timestamp()
    );
    pending constant jsonb := pgflowq.pending_run_counts();
    at timestamptz;
    oldest timestamptz;
    has_table boolean;
begin
    for name, kind, paused in
        select q.queue_name, q.face, q.paused from pgflowq.queues q order by q.queue_name
    loop
        select 0, 0, 0, 0, null, count(*) into depth, delayed, running, held, oldest, dead_letters
        from pgflowq.dead_letters s where s.queue_name = name;
        at := clock_timestamp();
        has_table := to_regclass(pgflowq.queue_table(name)) is not null;

        if has_table and kind = 'flows' and (paused_steps <> '{}' or exists (
            select from pgflowq.turns where queue_name = name and held_by is not null
        )) then
            -- Telling the lanes apart means reading each message's header, so it is done only if need be.
            execute format(
                $count$
                with lanes as materialized (
                    select coalesce(headers ->> 'lane', '') collate "C" as lane,
                        count(*) filter (where vt <= $1) as due, count(*) filter (where vt > $1) as delayed,
                        min(vt) filter (where vt <= $1 and isfinite(vt)) as oldest
                    from %1$s where headers -> 'leased' is null group by 1
                ),
                lines as materialized (select distinct split_part(lane, E'\t', -1) as line from lanes)
                select coalesce(sum(due) filter (where not is_held), 0), coalesce(sum(delayed), 0),
                    (select count(*) from %1$s where headers -> 'leased' is not null),
                    min(oldest) filter (where not is_held), coalesce(sum(due) filter (where is_held), 0)
                from (
                    select *, exists (
                        select from pgflowq.turns
                        where lane = l.lane and held_by is not null and due_at > $1 offset 0
                    ) or $2 <> '{}' and split_part(lane, E'\t', -1) in (
                        select line from lines
                        where pgflowq.limiting_step(pgflowq.step_of_lane(line), line) = any ($2)
                    ) as is_held
                    from lanes l
                    offset 0
                ) judged
                $count$,
                pgflowq.queue_table(name)
            ) into depth, delayed, running, oldest, held using at, paused_steps;
        elsif has_table then
            execute format(
                $count$
                select count(*) filter (where vt <= $1), count(*) filter (where vt > $1),
                    (select count(*) from %1$s where headers -> 'leased' is not null),
                    min(vt) filter (where vt <= $1 and isfinite(vt))
                from %1$s
                where headers -> 'leased' is null
                $count$,
                pgflowq.queue_table(name)
            ) into depth, delayed, running, oldest using at;
        end if;

        depth := depth + coalesce((pending -> name -> 'due')::bigint, 0);
        held := held + coalesce((pending -> name -> 'held')::bigint, 0);
        oldest_age := extract(epoch from at - least(oldest, (pending -> name ->> 'oldest')::timestamptz));
        return next;
    end loop;
end
$$;
