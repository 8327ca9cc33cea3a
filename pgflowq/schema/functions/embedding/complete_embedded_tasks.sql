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
