-- Refuses a value given in SQL that is past a limit. Python checks its own before it sends them.
create or replace function pgflowq.check_payload(payload jsonb, what text)
returns void
language plpgsql stable as $$
declare
    limits pgflowq.settings := (select s from pgflowq.settings s where only_row);
begin
    if payload @? format(
        'strict $.**{%s} ? (@.type() == "array" || @.type() == "object")', limits.max_nesting
    )::jsonpath then
        raise exception '% is nested deeper than the limit (max_nesting) of % levels.',
            what, limits.max_nesting using errcode = 'PQ002';
    end if;
    -- Python could not read such a number, and its text is thousands of times its stored size.
    if payload @? 'strict $.** ? (@.type() == "number" && @.abs() >= 1e4300)' then
        raise exception '% has a number of more than 4300 digits.', what
            using errcode = 'PQ002', hint = 'Pass it as a string.';
    end if;
    if octet_length(payload::text) > limits.max_payload_bytes then
        raise exception '% is larger than the limit (max_payload_bytes) of % bytes.',
            what, limits.max_payload_bytes using errcode = 'PQ002';
    end if;
end
$$;
