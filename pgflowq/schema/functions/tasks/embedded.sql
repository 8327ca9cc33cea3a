-- Tasks that have no row of their own. README.md explains them, under "Where a task is stored".

-- Completes embedded tasks of one queue whose messages still hold their reports' claims, and
-- deletes those messages. Tasks that are whole runs complete their runs here. Those that are
-- embedded in steps are returned, for end_steps to record task and step in one write.
create or replace function pgflowq.complete_embedded_tasks(
    queue text, reports pgflowq.report[], message_ids bigint[], are_whole_runs boolean
)
returns pgflowq.ended_claim[]
language plpgsql as $$
declare
    ended pgflowq.ended_claim[];
    with_retention uuid[];
    with_keys uuid[];
    child_runs uuid[];
begin
    execute 'select pgflowq_queues.end_' || pgflowq.pgmq_name(queue) || '($1, $2)'
    into ended using reports, message_ids;

    if not are_whole_runs then
        return ended;
    end if;

    with completed as (
        update pgflowq.runs r
        set status = 'completed',
            output = jsonb_build_object(
                (select step_name from pgflowq.steps where step_id = e.step_id), e.output
            ),
            task_worker_id = e.worker_id, task_claimed_at = e.claimed_at,
            finished_at = clock_timestamp(), ended_event = nextval('pgflowq.event_ids')
        from unnest(ended) e
        where r.run_id = any (array[e.run_id])
        returning r.run_id, r.retention, r.key_fields is not null as has_keys, r.parent_run_id
    )
    select array_agg(run_id) filter (where retention is not null), array_agg(run_id) filter (where has_keys),
        array_agg(run_id) filter (where parent_run_id is not null)
    into with_retention, with_keys, child_runs from completed;
    if child_runs is not null then
        perform pgflowq.report_to_checkpoints(child_runs);
    end if;
    if with_keys is not null then
        perform pgflowq.release_keys(with_keys);
    end if;
    if with_retention is not null then
        perform pgflowq.schedule_deletions(with_retention);
    end if;
    if cardinality(ended) > 0 then
        delete from pgflowq.run_index i using unnest(ended) e where i.run_id = any (array[e.run_id]);
        perform pgflowq.notify_at_commit('pgflowq_runs');
    end if;
    return null;
end
$$;

-- Gives the unfinished tasks that are embedded in these steps, or in their runs, rows of their own.
-- Whatever is not a task's usual completion calls this first, and then deals only with such rows.
-- The caller holds the runs' locks.
create or replace function pgflowq.separate_tasks(steps pgflowq.step_ref[])
returns void
language plpgsql as $$
declare
    batch record;
    claims pgflowq.claim[];
begin
    for batch in
        select d.queue_name, array_agg(t::pgflowq.embedded_tasks) as tasks, array_agg(t.message_id) as message_ids
        from (select distinct * from unnest(steps)) s,
            lateral (
                select * from pgflowq.embedded_tasks
                where run_id = s.run_id and step_id = s.step_id limit 1
            ) t,
            lateral (select queue_name from pgflowq.steps where step_id = s.step_id offset 0) d
        group by d.queue_name
    loop
        -- The messages stay locked, so no worker can claim one while its claim is being moved.
        claims := pgflowq.lock_claims(batch.queue_name, batch.message_ids);
        insert into pgflowq.run_tasks (
            run_id, step_id, task_index, queue_name, message_id, lane, queued_at,
            status, token, worker_id, started_at
        )
        select t.run_id, t.step_id, 0, batch.queue_name, t.message_id,
            pgflowq.lane_of_embedded_task(t.run_id, t.step_id), t.queued_at,
            case when c.token is null then 'queued' else 'started' end,
            c.token, c.worker_id, c.claimed_at
        from unnest(batch.tasks) with ordinality t, lateral (select (claims[t.ordinality]).*) c;

        with separated as (
            update pgflowq.runs r set task_step_id = null, task_message_id = null
            from unnest(batch.tasks) t
            where r.run_id = any (array[t.run_id]) and t.is_whole_run
            returning t.run_id, t.step_id, r.started_at, r.started_event
        )
        insert into pgflowq.run_steps
            (run_id, step_id, status, remaining_deps, started_at, started_event)
        select run_id, step_id, 'started', 0, started_at, started_event + 1 from separated;

        update pgflowq.run_steps s set message_id = null
        from unnest(batch.tasks) t
        where s.run_id = any (array[t.run_id]) and s.step_id = t.step_id and not t.is_whole_run;
    end loop;
end
$$;

-- The claim that a leased message holds for an embedded task. Its `leased` header is then the array
-- [token, worker, seconds since 1970], which is half the size of an object.
create or replace function pgflowq.claim_in(headers jsonb)
returns pgflowq.claim
language sql stable
return row(
    (headers #> '{leased,0}')::bigint,
    (headers #>> '{leased,1}')::uuid,
    to_timestamp((headers #> '{leased,2}')::double precision)
)::pgflowq.claim;

-- The claim on an embedded task that has not finished, for the view step_tasks.
create or replace function pgflowq.current_claim(queue text, message_id bigint)
returns pgflowq.claim
language plpgsql stable strict security definer as $$
declare
    headers jsonb;
begin
    if to_regclass(pgflowq.queue_table(queue)) is not null then
        execute format('select headers from %s where msg_id = $1', pgflowq.queue_table(queue))
        into headers using message_id;
    end if;
    return pgflowq.claim_in(headers);
end
$$;

-- The lane of a task that has no row in which to keep it.
create or replace function pgflowq.lane_of_embedded_task(run uuid, step integer)
returns text
language plpgsql stable as $$
begin
    return (
        select pgflowq.lane_with_keys(
            pgflowq.task_lane(priority, step, null, pinned_commit, environment),
            (select lane_keys from pgflowq.steps where step_id = step), key_fields
        )
        from pgflowq.runs where run_id = run
    );
end
$$;

-- Locks messages, and returns the claim that each holds, in order. One that is waiting or missing
-- has an empty claim.
create or replace function pgflowq.lock_claims(queue text, message_ids bigint[])
returns pgflowq.claim[]
language plpgsql as $$
declare
    claims pgflowq.claim[];
begin
    if to_regclass(pgflowq.queue_table(queue)) is not null then
        execute format(
            $claims$
            select array_agg(pgflowq.claim_in(m.headers) order by wanted.ordinality)
            from unnest($1) with ordinality as wanted (message_id) left join lateral (
                select headers from %s where msg_id = wanted.message_id for update
            ) m on true
            $claims$,
            pgflowq.queue_table(queue)
        ) into claims using message_ids;
    end if;
    return claims;
end
$$;

-- A claim with a token that is never used again, in the form that claim_in reads.
create or replace function pgflowq.new_claim(worker uuid, claimed_at timestamptz)
returns jsonb
language sql
return jsonb_build_array(nextval('pgflowq.claim_tokens'), worker, extract(epoch from claimed_at));

-- Gives steps a row, as `created`, unless they have one. A step needs none until something happens
-- to it. The caller holds the runs' locks.
create or replace function pgflowq.store_steps(steps pgflowq.step_ref[])
returns void
language plpgsql as $$
begin
    insert into pgflowq.run_steps (run_id, step_id, remaining_deps)
    select s.run_id, s.step_id,
        (select cardinality(depends_on) from pgflowq.steps where step_id = s.step_id)
    from unnest(steps) s
    where not exists (
        select from pgflowq.run_steps where run_id = s.run_id and step_id = s.step_id offset 0
    )
    on conflict do nothing;
end
$$;
