-- A rate is a token bucket, and this is the most that it holds while a task of this cost is first in line.
--
-- Without a burst, starts are spaced evenly. A little slack lets them go in batches, and the spacing
-- is stretched by as much, so that no period ever holds more starts than the rate says.
create or replace function pgflowq.bucket_size(state pgflowq.limit_state, cost double precision)
returns double precision
language sql immutable
return coalesce(state.burst, greatest(cost, 1) + state.slack_seconds / state.spacing_seconds);
