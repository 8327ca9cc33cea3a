-- When a lane whose first task has this cost is worth another look, or null if the task can start now.
-- A freed permit is announced, so the time for one is only that at which it would lapse.
create or replace function pgflowq.waits_until(
    state pgflowq.limit_state, cost double precision, heeds_reservations boolean, at timestamptz
)
returns timestamptz
language sql stable
return nullif(
    greatest(
        at,
        state.paused_until,
        case when cost > state.free_permits then state.first_permit_lapses_at end,
        state.next_start_at + make_interval(secs => (cost - 1) * state.spacing_seconds),
        case when heeds_reservations and state.reserved_for is not null
            then at + interval '50ms' + (state.reserved_until - at) / 20
        end
    ),
    at
);
