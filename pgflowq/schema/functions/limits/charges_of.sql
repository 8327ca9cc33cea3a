-- What each candidate would take from each limit of the step `limiting`. A cost that is no number, or that
-- can never fit, has a `refusal` and takes nothing. The task is then claimed only to be failed.
create or replace function pgflowq.charges_of(
    step pgflowq.steps, limiting pgflowq.steps, candidates pgflowq.candidate[]
)
returns pgflowq.charge[]
language plpgsql stable as $$
begin
    return array(
        select (
            c.ordinality, c.lane, c.message_id, s.limit_name, s.is_per_key,
            case when s.is_per_key and s.has_keys then pgflowq.lane_key(c.lane, s.position) else '' end,
            case when refusal is null then task.cost else 0 end, refusal, s.has_costs
        )::pgflowq.charge
        from (
                select s.*, least(l.concurrency, coalesce(l.burst, l.rate_count)) as greatest_cost,
                    -- Only older code may have this step, from before the limit lost its `per`.
                    l.per is not null as has_keys,
                    exists (
                        select from pgflowq.step_limits
                        where limit_name = s.limit_name and cost is distinct from 1
                    ) as has_costs
                from pgflowq.step_limits s,
                    lateral (select * from pgflowq.limits where limit_name = s.limit_name offset 0) l
                where s.step_id = limiting.step_id
                offset 0
            ) s,
            unnest(candidates) with ordinality c,
            lateral (
                select coalesce(s.cost, pgflowq.cost_in_field(step, limiting, c.body, s.cost_field)) offset 0
            ) task (cost),
            lateral (
                select case
                    when task.cost is null then format(
                        'its cost under the limit "%s" is its field "%s", which is no number from 0 up',
                        s.limit_name, s.cost_field
                    )
                    when task.cost > s.greatest_cost then format(
                        'its cost of %s can never fit the limit "%s", which allows %s at once',
                        task.cost, s.limit_name, s.greatest_cost
                    )
                end
            ) checked (refusal)
    );
end
$$;
