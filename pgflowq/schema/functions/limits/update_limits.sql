-- Sets each limit to what the newest deployed code that declares it says. After a deploy it also wakes
-- the lanes that limits hold back, since other limits may hold for them. Workers call it when they start,
-- and then every few seconds, because a worker that is lost announces nothing.
create or replace function pgflowq.update_limits()
returns void
language plpgsql security definer as $$
declare
    declared jsonb;
    deployed bigint;
    stored pgflowq.limits;
    given pgflowq.limits;
begin
    if not exists (select from pgflowq.limits) then
        return;
    end if;
    -- Of two members with one name, the later is kept.
    select jsonb_object_agg(d.key, d.value order by w.rank desc) into declared
    from pgflowq.ranked_workers w, jsonb_each(w.declared_limits) d;
    select hashtextextended(string_agg(distinct code, ' ' order by code), 0) into deployed
    from pgflowq.serving_workers,
        concat_ws(' ', version_ids, cardinality(step_ids), queues, environment, git_commit, pinned_only) code;

    for stored in select * from pgflowq.limits order by limit_name loop
        given := jsonb_populate_record(stored, declared -> stored.limit_name);
        if given is distinct from stored then
            update pgflowq.limits
            set (concurrency, rate_count, rate_seconds, per, burst, deploy_hash)
                = (given.concurrency, given.rate_count, given.rate_seconds, given.per, given.burst, deployed)
            where limit_name = given.limit_name;
            update pgflowq.limit_keys set next_start_at = case when given.rate_count is not null then now() end
            where limit_name = given.limit_name and next_start_at > now();
            if given.per is distinct from stored.per then
                perform pgflowq.forget_limit_keys(given);
            end if;
        else
            continue when stored.deploy_hash is not distinct from deployed;
            -- A starting worker need not wait for whoever is pausing the limit. The next call gets it.
            update pgflowq.limits set deploy_hash = deployed
            where limit_name = (
                select limit_name from pgflowq.limits where limit_name = given.limit_name
                for no key update skip locked
            );
            continue when not found;
        end if;
        perform pgflowq.reconsider_limit(given.limit_name);
    end loop;
end
$$;
