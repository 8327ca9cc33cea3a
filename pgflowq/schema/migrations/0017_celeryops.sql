-- What operators look for among Celery's tasks.

-- The results of the tasks that have ended, in the order of their ends.
create index celery_results_by_end on pgflowq.celery_results (stored_at)
where stored_at is not null and (succeeded or details ->> 'state' in ('FAILURE', 'REVOKED'));

-- A dead letter by its task's id, or by the start of that. Anyone can write to a queue, so the id is cut short.
create index dead_letters_by_task_id on pgflowq.set_aside (
    (left(coalesce(body #>> '{headers,id}', body #>> '{properties,correlation_id}'), 200) collate "C")
);

drop function if exists pgflowq.celery_fire_chord(text), pgflowq.find_celery_message(text, bigint);
