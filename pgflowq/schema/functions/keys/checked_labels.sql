-- The labels that a start was given, each as text. Null if there are none.
create or replace function pgflowq.checked_labels(labels jsonb)
returns jsonb
language plpgsql immutable as $$
declare
    wrong text;
begin
    if jsonb_typeof(labels) <> 'object' then
        raise exception 'Labels are a JSON object of names and texts, and these are a JSON %.',
            jsonb_typeof(labels) using errcode = 'PQ002';
    end if;
    select name into wrong from jsonb_object_keys(labels) name where name !~ '^[^[:space:]=]{1,64}$';
    if found then
        raise exception '% cannot name a label.', to_json(left(wrong, 80))
            using errcode = 'PQ002', hint = 'A name has 1 to 64 characters, and no space or "=".';
    end if;
    return (
        select jsonb_object_agg(key, pgflowq.field_text(value))
        from jsonb_each(labels) where value <> 'null'
    );
end
$$;
