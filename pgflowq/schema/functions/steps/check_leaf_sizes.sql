-- Fails each leaf whose output would take its run's past the limit. Only outputs of 64 kB and more
-- are counted, since a flow's worth of smaller ones always fits.
create or replace function pgflowq.check_leaf_sizes(endings pgflowq.step_ending[])
returns pgflowq.step_ending[]
language plpgsql as $$
declare
    largest integer := (select max_joined_bytes from pgflowq.settings where only_row);
    ending pgflowq.step_ending;
    size bigint;
    others bigint;
begin
    for place in 1..cardinality(endings) loop
        ending := endings[place];
        size := pg_column_size(ending.output);
        continue when size is null or size < 65536;

        select coalesce(sum(output_bytes) filter (where step_id <> ending.step_id), 0) into others
        from pgflowq.run_steps s
        where run_id = ending.run_id and status in ('started', 'completed')
            and (select is_leaf from pgflowq.steps where step_id = s.step_id)
        having bool_or(step_id = ending.step_id);
        continue when not found;

        if others > 0 and others + size > largest then
            endings[place] := pgflowq.ending_by_mode(ending.run_id, ending.step_id, 'fail', null, format(
                'with its output, the run''s is larger than the limit (max_joined_bytes) of %s bytes',
                largest
            ));
        else
            update pgflowq.run_steps set output_bytes = size
            where run_id = ending.run_id and step_id = ending.step_id;
        end if;
    end loop;
    return endings;
end
$$;
