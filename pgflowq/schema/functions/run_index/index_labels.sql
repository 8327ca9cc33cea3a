-- Lists runs in pgflowq.run_labels, under the labels that they have now.
create or replace function pgflowq.index_labels(run_ids uuid[])
returns void
language plpgsql as $$
begin
    insert into pgflowq.run_labels
    select key || '=' || value, run_id from pgflowq.runs, jsonb_each_text(labels)
    where run_id = any (run_ids);
end
$$;
