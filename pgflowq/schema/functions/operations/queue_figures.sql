-- Counts each queue's due, delayed and running messages and its dead letters. The two conditions on
-- `leased` match the queue's two partial indexes, so the messages' bodies are never read. A queue
-- whose table has been dropped counts as empty. The column `face` is the queue kind.
create or replace function pgflowq.queue_figures()
returns table (
    name text, face text, paused boolean, depth bigint, delayed bigint, running bigint,
    oldest_age double precision, set_aside bigint
)
language plpgsql security definer as $$
begin
    for name, face, paused in
        select q.queue_name, q.face, q.paused from pgflowq.queues q order by q.queue_name
    loop
        select 0, 0, 0, null, count(*) into depth, delayed, running, oldest_age, set_aside
        from pgflowq.dead_letters s where s.queue_name = name;

        if to_regclass(pgflowq.queue_table(name)) is not null then
            execute format(
                $count$
                select count(*) filter (where vt <= $1), count(*) filter (where vt > $1),
                    (select count(*) from %1$s where headers -> 'leased' is not null),
                    extract(epoch from $1 - min(vt) filter (where vt <= $1 and isfinite(vt)))
                from %1$s
                where headers -> 'leased' is null
                $count$,
                pgflowq.queue_table(name)
            ) into depth, delayed, running, oldest_age using clock_timestamp();
        end if;
        return next;
    end loop;
end
$$;
