-- Refuses new runs whose labels or key fields are past a limit.
create or replace function pgflowq.check_keys(new_runs pgflowq.new_run[])
returns void
language plpgsql immutable as $$
declare
    most_labels constant integer := 16;
    most_bytes constant integer := 200;
    wrong record;
begin
    select count(*) into wrong
    from unnest(new_runs) with ordinality r, jsonb_object_keys(r.labels)
    group by r.ordinality having count(*) > most_labels;
    if found then
        raise exception 'A run has % labels, and the limit is %.', wrong.count, most_labels
            using errcode = 'PQ002';
    end if;

    select key, octet_length(value) as bytes into wrong
    from unnest(new_runs) r, jsonb_each_text(coalesce(r.labels, '{}') || coalesce(r.key_fields, '{}'))
    where octet_length(value) > most_bytes;
    if found then
        raise exception 'The label or key "%" has % bytes, and the limit is %.',
            wrong.key, wrong.bytes, most_bytes
            using errcode = 'PQ002', hint = 'Use an id or a hash in its place.';
    end if;
end
$$;
