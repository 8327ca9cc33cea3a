-- The key for the values of a limit's `per` fields, given as a JSON array in their order.
create or replace function pgflowq.limit_key(field_values jsonb)
returns text
language plpgsql immutable security definer as $$
begin
    return (
        select pgflowq.key_of(jsonb_agg(ordinality::text order by ordinality), jsonb_object_agg(ordinality, value))
        from jsonb_array_elements(field_values) with ordinality
    );
end
$$;
