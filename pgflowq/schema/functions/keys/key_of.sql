-- The key that `fields`, a JSON array of names, give to a run or to one of its map's items. It is the
-- text of a single field, or a JSON array of the texts of several. A field that is missing is empty.
--
-- A start refuses a long field. One that appears later, in an item or in a subflow's input, is
-- shortened with a hash so that it still fits an index.
create or replace function pgflowq.key_of(fields jsonb, run_fields jsonb, item jsonb default null)
returns text
language plpgsql immutable as $$
declare
    texts text[];
    key text;
begin
    for position in 0..jsonb_array_length(fields) - 1 loop
        texts := texts || coalesce(pgflowq.field_text(coalesce(
            nullif(item #> string_to_array(fields ->> position, '.'), 'null'),
            run_fields -> (fields ->> position)
        )), '');
    end loop;
    key := case cardinality(texts) when 1 then texts[1] else coalesce(to_json(texts)::text, '') end;
    if octet_length(to_json(key)::text) > 250 then
        return left(key, 24) || '...' || left(encode(sha256(convert_to(key, 'UTF8')), 'hex'), 32);
    end if;
    return key;
end
$$;
