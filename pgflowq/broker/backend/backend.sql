-- name: size_chord
select pgflowq.celery_size_chord(%s, %s, %s, %s);

-- name: finish_chord_part
select * from pgflowq.celery_finish_chord_part(%s, %s, %s, %s, %s, %s, %s, %s);

-- name: fire_chord
select pgflowq.celery_fire_chord(%s);
