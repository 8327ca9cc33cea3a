-- The cost that a limit lets start at a moment, while a task of `first_cost` is first in line.
create or replace function pgflowq.room_in(
    state pgflowq.limit_state, first_cost double precision, at timestamptz
)
returns double precision
language sql stable
return least(state.free_permits, case when state.spacing_seconds is not null then least(
    pgflowq.bucket_size(state, first_cost),
    1 + date_part('epoch', at - state.next_start_at) / state.spacing_seconds
) end);
