-- name: columns
select attname, quote_ident(attname), coalesce(pg_get_expr(adbin, adrelid), 'null'),
    col_description(attrelid, attnum), (
        select string_agg(pg_get_expr(conbin, conrelid, true), ' AND ') from pg_constraint
        where conrelid = attrelid and contype = 'c' and attnum = any (conkey)
    )
from pg_attribute left join pg_attrdef on (adrelid, adnum) = (attrelid, attnum)
where attrelid = 'pgflowq.settings'::regclass
    and attnum > 0 and not attisdropped and attname <> 'only_row'
order by attnum;
