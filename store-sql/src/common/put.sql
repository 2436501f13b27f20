-- Makes or replaces waiting rows. An empty message leaves the stored one as it is.
WITH put (queue, identity, message_id, effect_key, sequence_key, state, attempts, starts, wait, lease,
          rank, wake_at, reason, error, owner, kind, message) AS ({rows})
INSERT INTO {waiting} AS stored
       (queue, identity, message_id, effect_key, sequence_key, state, attempts, starts, due, lease,
        rank, wake_at, reason, error, owner, kind, message, deliveries, since)
SELECT queue, identity, message_id, effect_key, sequence_key, state, attempts, starts,
       {now} + wait * {microsecond}, lease, rank, wake_at, reason, error, owner, kind, message, 0, {now}
FROM put
WHERE true -- SQLite would read the next ON as a join's.
ON CONFLICT (identity, queue) DO UPDATE SET
    message_id = excluded.message_id,
    effect_key = excluded.effect_key,
    sequence_key = excluded.sequence_key,
    state = excluded.state,
    attempts = excluded.attempts,
    starts = excluded.starts,
    due = excluded.due,
    lease = excluded.lease,
    rank = excluded.rank,
    wake_at = excluded.wake_at,
    reason = excluded.reason,
    error = excluded.error,
    owner = excluded.owner,
    kind = CASE WHEN length(excluded.message) = 0 THEN stored.kind ELSE excluded.kind END,
    message = CASE WHEN length(excluded.message) = 0 THEN stored.message ELSE excluded.message END,
    deliveries = 0,
    since = excluded.since
