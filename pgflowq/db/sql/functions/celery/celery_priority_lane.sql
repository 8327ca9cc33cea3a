-- The lane in which a publisher puts a message of this body's priority.
create or replace function pgflowq.celery_priority_lane(body jsonb)
returns text
language plpgsql immutable as $$
declare
    priority numeric := substring(body #>> '{properties,priority}' from '^[0-9]{1,9}');
begin
    return case when priority > 0 then to_char(least(priority, 255), 'FM000') else '' end;
end
$$;
