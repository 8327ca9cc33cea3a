-- Whether a worker takes from a lane that task_lane has named.
--
-- The keys of `steps` are the ids of the steps that it can run. If it may decline a step's calls,
-- as a worker of another release does, the step's negative id is a key too, and it passes over the
-- calls that have been declined before.
--
-- Only a worker and a run that both have an environment need to have the same one.
create or replace function pgflowq.can_serve_lane(
    lane text, steps jsonb, own_commit text, pinned_only boolean, own_environment text
)
returns boolean
language sql immutable
return steps ? split_part(lane, ':', 2)
    and case split_part(lane, ':', 4)
        when '' then not pinned_only
        else split_part(lane, ':', 4) = own_commit
    end
    and (pgflowq.attribute_of_lane(lane, 'environment') <> own_environment) is not true
    and not (split_part(lane, ':', 3) = 'declined' and steps ? ('-' || split_part(lane, ':', 2)));
