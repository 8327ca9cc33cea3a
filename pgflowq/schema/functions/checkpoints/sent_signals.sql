-- Which of the signals that running handlers wait for have been sent, the earliest first. `tasks` is a JSON
-- array of pgflowq.handler_write, in which each `value` is an array of names.
create or replace function pgflowq.sent_signals(tasks json)
returns table (request integer, name text)
language plpgsql stable security definer as $$
#variable_conflict use_column
begin
    return query
    select t.request, awaited
    from json_populate_recordset(null::pgflowq.handler_write, tasks) t,
        json_array_elements_text(t.value) awaited,
        lateral (
            select sent_at from pgflowq.checkpoint_signals
            where run_id = t.run_id and name = awaited collate "C" offset 0
        ) s
    order by s.sent_at;
end
$$;
