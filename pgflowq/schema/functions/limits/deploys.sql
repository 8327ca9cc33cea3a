-- Keeping limits in step with the deployed code.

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

-- Forgets the rates and pauses of a limit's keys, which mean nothing once its `per` has changed. If it has
-- none any more, the tasks that are running count against the whole limit. The caller holds the limit's lock.
create or replace function pgflowq.forget_limit_keys(changed pgflowq.limits)
returns void
language plpgsql as $$
begin
    delete from pgflowq.limit_keys where limit_name = changed.limit_name;
    -- A report that is freeing a permit waits for the limit's lock next, so its permit is skipped.
    update pgflowq.limit_permits set key = ''
    where changed.per is null and ctid = any (array(
        select ctid from pgflowq.limit_permits where limit_name = changed.limit_name for update skip locked
    ));
end
$$;

-- Stores the steps of other versions to which a worker's code gives other limits. `changes` has the
-- `own_step_ids` of each, under its id.
create or replace function pgflowq.record_changed_limits(worker uuid, changes jsonb)
returns void
language plpgsql as $$
begin
    with recorded as (
        insert into pgflowq.changed_limits (step_id, worker_id, own_step_ids)
        select key::integer, worker, value from jsonb_each(changes)
        on conflict do nothing
        returning step_id, own_step_ids
    )
    -- The tasks stay in their own version's queue, which may have had no keyed lanes so far.
    update pgflowq.queues set has_turns = true
    where not has_turns and queue_name = any (array(
        select (select queue_name from pgflowq.steps where step_id = r.step_id)
        from recorded r, jsonb_each(r.own_step_ids) own
        where (select lane_keys from pgflowq.steps where step_id = own.value::integer) is not null
    ));
end
$$;

-- The id of the step whose limits hold for the tasks in one of a step's lanes. That is the step itself,
-- unless the newest code that serves the lane gives it other limits.
create or replace function pgflowq.limiting_step(step integer, lane text)
returns integer
language plpgsql stable as $$
begin
    if not exists (select from pgflowq.changed_limits where step_id = step) then
        return step;
    end if;
    return coalesce((
        select (
            select coalesce(own_step_ids -> pgflowq.attribute_of_lane(lane, 'environment'), own_step_ids -> '')::integer
            from pgflowq.changed_limits where step_id = step and worker_id = w.worker_id
        )
        from pgflowq.ranked_workers w
        where step = any (w.step_ids) and pgflowq.can_serve_lane(
            split_part(lane, E'\t', -1), jsonb_build_object(step, true), w.git_commit, w.pinned_only, w.environment
        )
        order by w.rank
        limit 1
    ), step);
end
$$;
