-- Takes back what failed when these tasks became dead letters, now that they are replayed. Their results and those
-- of the tasks after them are pending again, and their chords wait for them again. Only a worker can read a
-- message's body, so it has listed all that in a row of the result backend: see Backend.prepare_for_replay.
create or replace function pgflowq.celery_undo_failures(task_ids text[])
returns void
language plpgsql as $$
declare
    lists jsonb[];
    part record;
begin
    with taken as (
        delete from pgflowq.celery_results
        where key = any (array(select 'pgflowq-dead-letter-' || id from unnest(task_ids) id))
        returning details
    )
    select array_agg(details) into lists from taken;

    for part in
        select p.* from unnest(lists) list,
            jsonb_to_recordset(list -> 'parts') p (chord_key text, group_index integer, task_id text)
        order by p.chord_key
    loop
        -- The chord is locked before its parts, as in celery_finish_chord_part.
        perform from pgflowq.celery_chords where chord_key = part.chord_key for no key update;
        delete from pgflowq.celery_chord_parts
        where (chord_key, group_index, task_id)
            = (part.chord_key, coalesce(part.group_index, 2147483647), part.task_id);
        if found then
            update pgflowq.celery_chords set finished = finished - 1, fired = false
            where chord_key = part.chord_key;
        end if;
    end loop;

    -- They are locked in the order in which celery_record writes them.
    delete from pgflowq.celery_results where key = any (array(
        select key from pgflowq.celery_results
        where details ->> 'state' = 'FAILURE' and key = any (array(
            select jsonb_array_elements_text(list -> 'results') from unnest(lists) list
            -- A dead letter from before there were lists may have failed too.
            union select 'celery-task-meta-' || id from unnest(task_ids) id
        ))
        order by key collate "C"
        for update
    ));
end
$$;
