-- What earlier releases call. It is find_due_workflows, with each workflow's row in place of its name.
create or replace function pgflowq.due_workflows(
    worker uuid, horizon timestamptz,
    out checked_at timestamptz, out due jsonb, out next_at timestamptz, out held bigint
)
language plpgsql security definer as $$
begin
    select f.checked_at, f.next_at, f.held,
        (select jsonb_agg(w) from pgflowq.read_due_workflows(worker, f.due, f.checked_at) w)
    into checked_at, next_at, held, due
    from pgflowq.find_due_workflows(worker, horizon) f;
end
$$;
