-- Has workers look again at everything that a limit holds back, or that one of its keys does. The caller
-- has changed the limit, and holds its lock.
create or replace function pgflowq.reconsider_limit(name text, key text default null)
returns void
language plpgsql as $$
begin
    perform pgflowq.wake_held_lanes(case when key is not null then array[name || ':' || key] else array(
        select distinct held_by from pgflowq.turns where held_by >= name || ':' and held_by < name || ';'
    ) end);
    perform pgflowq.wake_limited_queues(array[name]);
end
$$;
