-- Says why a pending run has not begun. The runs ahead of it are counted up to 1,000.
create or replace function pgflowq.why_pending(entry pgflowq.keyed_runs)
returns text
language plpgsql as $$
declare
    ahead constant uuid[] := pgflowq.runs_ahead(entry, 1001);
    reasons text;
begin
    select concat_ws(
        ' ',
        case when r.finished_at is not null and ahead <> '{}' then
            'The run has stopped, and its failure handler starts in its turn.'
        end,
        case when entry.due_at > clock_timestamp() then
            format('The run is debounced until %s.', pgflowq.time_in_words(entry.due_at))
        end,
        case when ahead <> '{}' then format(
            'The run waits behind run %s, which is first for the ordered_by key %s.',
            ahead[1], to_json(pgflowq.key_of(d.run_keys -> 'ordered_by', r.key_fields))
        ) end,
        case when ahead[1] = entry.run_id or exists (
            select from pgflowq.runs where run_id = ahead[1] and finished_at is not null
        ) then 'That run has stopped, but one of its handlers has yet to end.' end,
        case
            when cardinality(ahead) > 1000 then 'Over 1,000 runs are ahead of it.'
            when cardinality(ahead) > 1 then format('%s runs are ahead of it.', cardinality(ahead))
        end
    )
    into reasons
    from pgflowq.runs r,
        lateral (select run_keys from pgflowq.steps where version_id = r.version_id limit 1) d
    where r.run_id = entry.run_id;

    if reasons <> '' then
        return reasons;
    elsif entry.error is not null then
        return format('The run could not begin, and will be tried again. PostgreSQL said: %s.', entry.error);
    elsif (select paused from pgflowq.queues where queue_name = entry.queue_name) then
        return format('The run is due to begin, but the queue "%s" is paused.', entry.queue_name);
    end if;
    return 'The run is due to begin, and waits for a worker.';
end
$$;
