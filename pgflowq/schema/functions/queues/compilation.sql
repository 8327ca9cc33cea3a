-- Giving each queue its own copy of the statements on a queue's table.
--
-- A statement that is built around a table's name is planned on every call, which for a single message costs
-- several times what it takes to run. So such a statement is written as a template: a function in the schema
-- pgflowq_queues that takes the queue's name first, calls its table `this_queue`, and returns through `out`
-- parameters. Each queue gets a copy of each template, which keeps its plan.
--
-- Callers leave the schema out. They then reach the template's dispatcher, which calls the queue's copy.

-- What the names of a queue's copies end in.
create function queue_suffix(queue text)
returns text
language sql stable
return '_' || left(encode(sha256(convert_to(queue, 'UTF8')), 'hex'), 24);

create function compile_queue(queue text)
returns void
language plpgsql set check_function_bodies = off as $$
declare
    copy_of_each constant text := '\1' || queue_suffix(queue);
begin
    execute regexp_replace(
        replace(queue_templates(), 'this_queue', queue_table(queue)), '(pgflowq_queues\.\w+)', copy_of_each, 'g'
    );
end
$$;

-- Each migration calls this once, while pgflowq_queues has only the templates. Besides their dispatchers, it creates
-- queue_templates, which returns the script that makes the templates.
create function create_dispatchers()
returns void
language plpgsql as $$
declare
    template record;
    script text := '';
begin
    for template in
        select t.oid, t.proname as name, p.*, case t.provolatile when 's' then 'stable' end as volatility
        from pg_proc t, lateral (
            select string_agg(name, ', ') filter (where mode is distinct from 'o') as inputs,
                string_agg('$' || place, ', ') filter (where mode is distinct from 'o') as placeholders,
                string_agg(name, ', ') filter (where mode = 'o') as outputs
            from unnest(t.proargnames, t.proargmodes) with ordinality as parameter (name, mode, place)
        ) p
        where t.pronamespace = 'pgflowq_queues'::regnamespace
    loop
        execute format(
            'alter function %s set search_path = pgflowq_engine, pgflowq, pg_temp', template.oid::regprocedure
        );
        script := script || format(
            E'%s;\nrevoke all on function pgflowq_queues.%s from public;\n', pg_get_functiondef(template.oid),
            template.name
        );
        execute format(
            $dispatcher$
            create function %1$s(%2$s) %3$s language plpgsql %4$s as $body$
            begin
                execute 'select %5$s pgflowq_queues.%1$s' || queue_suffix(queue) || '(%6$s)' %7$s using %8$s;
            end
            $body$
            $dispatcher$,
            template.name, pg_get_function_arguments(template.oid),
            case when template.outputs is null then 'returns void' end, template.volatility,
            case when template.outputs like '%,%' then '* from' end, template.placeholders,
            'into ' || template.outputs, template.inputs
        );
    end loop;
    execute format('create function queue_templates() returns text language sql immutable return %L', script);
end
$$;
