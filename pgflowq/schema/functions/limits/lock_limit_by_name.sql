-- Locks a limit for an operator, and refuses a key if the limit has none.
create or replace function pgflowq.lock_limit_by_name(name text, key text)
returns void
language plpgsql as $$
declare
    per text[];
begin
    select l.per into per from pgflowq.limits l where limit_name = name for no key update;
    if not found then
        raise exception 'No limit is named "%".', name using errcode = 'PQ001', hint = format(
            'A worker registers its limits when it starts. Known: %s.',
            coalesce((select string_agg(limit_name, ', ' order by limit_name) from pgflowq.limits), 'none')
        );
    elsif key is not null and per is null then
        raise exception 'The limit "%" has no per=, so it has no keys.', name
            using errcode = 'PQ001', hint = 'Leave the key out.';
    elsif octet_length(key) > 250 then
        raise exception 'No key is as long as % bytes.', octet_length(key) using errcode = 'PQ002';
    end if;
end
$$;
