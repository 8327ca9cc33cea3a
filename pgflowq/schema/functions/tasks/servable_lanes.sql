-- The waiting lanes that a worker can take from. One without a priority is none of the engine's
-- making, and any worker clears it. `steps` also has the negative id of a task whose calls the
-- worker may decline, and so passes over those that have been declined.
create or replace function pgflowq.servable_lanes(
    queue text, steps jsonb, own_commit text, pinned_only boolean
)
returns table (lane text, due_at timestamptz, priority integer, step_key text, is_solo boolean)
language plpgsql as $$
begin
    return query
    select l.lane, l.due_at, l.priority, split_part(l.lane, ':', 2), l.lane like '%:solo'
    from (
        select w.*, case when w.lane like '_:%:%:%' and ascii(w.lane) between 48 and 57
            then ascii(w.lane) - 48
        end as priority
        from pgflowq.waiting_lanes(queue) w
    ) l
    where l.priority is null or steps ? split_part(l.lane, ':', 2) and case split_part(l.lane, ':', 4)
        when '' then not pinned_only else split_part(l.lane, ':', 4) = own_commit
    end and not (l.lane like '%:declined:%' and steps ? ('-' || split_part(l.lane, ':', 2)));
end
$$;
