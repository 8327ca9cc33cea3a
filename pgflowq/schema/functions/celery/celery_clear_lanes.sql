-- Deletes the messages that wait in the lanes that begin with `prefix`, and counts them.
-- In the "C" collation '~' sorts after every character of a lane, so the range is a prefix search.
create or replace function pgflowq.celery_clear_lanes(store text, prefix text)
returns bigint
language plpgsql as $$
declare
    cleared bigint;
begin
    execute format(
        $clear$
        delete from %s
        where headers -> 'leased' is null
            and coalesce(headers ->> 'lane', '') collate "C" between $1 and $1 || '~'
        $clear$,
        pgflowq.queue_table(store)
    ) using prefix;
    get diagnostics cleared = row_count;
    return cleared;
end
$$;
