-- queue_counts with the columns that earlier versions of pgflowq expect. Held work counts as delayed.
create or replace function pgflowq.queue_figures()
returns table (
    name text, face text, paused boolean, depth bigint, delayed bigint, running bigint,
    oldest_age double precision, set_aside bigint
)
language plpgsql security definer as $$
begin
    return query
    select q.name, q.kind, q.paused, q.depth, q.delayed + q.held, q.running, q.oldest_age, q.dead_letters
    from pgflowq.queue_counts() q;
end
$$;
