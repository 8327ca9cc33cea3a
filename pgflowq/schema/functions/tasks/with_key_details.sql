-- Adds to the `details` of claimed tasks the `key` by which each took its turn, the `limits` that it was
-- charged to, each with its key, and a `refusal` for one whose cost can never fit.
-- A claim cannot end a task, so its worker reports that as a failure.
create or replace function pgflowq.with_key_details(
    claimed pgflowq.claim_row[], candidates pgflowq.candidate[], charges pgflowq.charge[]
)
returns pgflowq.claim_row[]
language plpgsql immutable as $$
declare
    keys constant jsonb := (
        select jsonb_object_agg(message_id, split_part(lane, E'\t', -2)) from unnest(candidates)
    );
    refusals constant jsonb := (
        select jsonb_object_agg(message_id, refusal) from unnest(charges) where refusal is not null
    );
    limits constant jsonb := (
        select jsonb_object_agg(message_id, charged) from (
            select message_id, jsonb_object_agg(limit_name, key) as charged from unnest(charges) group by 1
        ) of_task
    );
    task pgflowq.claim_row;
    detailed pgflowq.claim_row[] := '{}';
begin
    foreach task in array claimed loop
        task.details := coalesce(task.details::jsonb, '{}') || jsonb_build_object(
            'key', keys -> task.message_id::text, 'limits', limits -> task.message_id::text,
            'refusal', refusals -> task.message_id::text
        );
        detailed := array_append(detailed, task);
    end loop;
    return detailed;
end
$$;
