-- Returns those of the given workers that are serving, which means that they still take new work.
create or replace function pgflowq.serving_among(worker_ids uuid[])
returns uuid[]
language plpgsql stable as $$
begin
    return array(select worker_id from pgflowq.serving_workers where worker_id = any (worker_ids));
end
$$;
