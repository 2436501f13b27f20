CREATE TABLE {migrations} (
    version bigint PRIMARY KEY,
    applied timestamptz NOT NULL
);

-- An effect is applied, or claimed if it has a token.
CREATE TABLE {ledger} (
    recorded   timestamptz NOT NULL,
    expires    timestamptz,
    token      uuid,
    queue      text COLLATE "C" NOT NULL,
    effect_key text COLLATE "C" NOT NULL,
    message_id text COLLATE "C" NOT NULL,
    PRIMARY KEY (queue, effect_key)
);

-- The room in each page lets a cursor move without touching the index.
CREATE TABLE {keys} (
    next_sequence bigint,
    queue         text COLLATE "C" NOT NULL,
    sequence_key  text COLLATE "C" NOT NULL,
    PRIMARY KEY (queue, sequence_key)
) WITH (fillfactor = 70);

-- Statistics say little about a table that swings between empty and huge. So the indexes are shaped
-- to leave the planner no choice: the key does not begin with the queue, and those that do are partial.
CREATE TABLE {waiting} (
    position     bigint GENERATED ALWAYS AS IDENTITY,
    since        timestamptz NOT NULL,
    due          timestamptz,
    attempts     bigint NOT NULL,
    starts       bigint NOT NULL,
    deliveries   bigint NOT NULL,
    rank         bigint,
    wake_at      bigint,
    identity     uuid NOT NULL,
    lease        uuid,
    queue        text COLLATE "C" NOT NULL,
    message_id   text COLLATE "C" NOT NULL,
    effect_key   text COLLATE "C" NOT NULL,
    sequence_key text COLLATE "C",
    state        text COLLATE "C" NOT NULL,
    kind         text NOT NULL,
    reason       text,
    error        text,
    owner        text,
    message      bytea NOT NULL,
    PRIMARY KEY (identity, queue)
) WITH (
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000,
    autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false
);
CREATE INDEX waiting_by_due ON {waiting} (queue, due, position) WHERE due IS NOT NULL;
CREATE INDEX waiting_by_line ON {waiting} (queue, sequence_key, rank, position) WHERE rank IS NOT NULL;
CREATE INDEX waiting_by_state ON {waiting} (queue, state, position) WHERE state <> '';
CREATE INDEX waiting_by_id ON {waiting} (message_id);

CREATE TABLE {decisions} (
    position      bigint GENERATED ALWAYS AS IDENTITY,
    decided       timestamptz NOT NULL,
    skipped_gap   boolean NOT NULL,
    queue         text COLLATE "C" NOT NULL,
    message_id    text COLLATE "C" NOT NULL,
    action        text NOT NULL,
    reason        text NOT NULL,
    note          text,
    replaced_body bytea,
    PRIMARY KEY (queue, message_id, position)
);

CREATE TABLE {outbox} (
    position       bigint GENERATED ALWAYS AS IDENTITY,
    failures       bigint NOT NULL DEFAULT 0,
    deferred_until timestamptz,
    namespace      text COLLATE "C" NOT NULL,
    queue          text COLLATE "C",
    sequence_key   text COLLATE "C",
    error          text,
    message        bytea NOT NULL,
    PRIMARY KEY (namespace, position)
) WITH (
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000,
    autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false
);
CREATE INDEX outbox_deferred ON {outbox} (namespace, sequence_key, deferred_until)
    WHERE deferred_until IS NOT NULL;

-- Runs as a transaction commits, for each of its outbox rows in turn.
CREATE FUNCTION {commit_outbox}() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    -- A key's rows are numbered again, so that their order is that of the commits. Finding the row by
    -- its address reads nothing that could make two serializable transactions conflict.
    IF NEW.sequence_key IS NOT NULL THEN
        UPDATE {outbox} SET position = DEFAULT WHERE ctid = NEW.ctid;
    END IF;
    -- Transactions that notify commit one at a time, so of those that commit together only one does.
    IF pg_try_advisory_xact_lock(TG_RELID::integer, 0) THEN
        PERFORM pg_notify('onceq_outbox', TG_TABLE_SCHEMA);
    END IF;
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER commit_outbox AFTER INSERT ON {outbox}
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION {commit_outbox}();

-- The query of the cursor that guards a handler's transaction.
CREATE FUNCTION {refuse_commit}() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE invalid_transaction_termination USING MESSAGE = 'a handler must leave the commit to onceq';
END $$;

-- Locks keys and then effects, which both come sorted, and reads what is known of them. A free effect
-- is locked by recording it as applied. Each statement sees what was committed before it began, so the
-- reads come after the locks. Returns NULL if there is nothing to tell, and otherwise a JSON array of
-- the session's synchronous_commit, the ledger rows, the waiting rows and the lines.
CREATE FUNCTION {lock_subjects}(
    _queue text, _keys text[], _effects text[], _ids text[], _identities uuid[],
    _patience text, _client_check text
) RETURNS text LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_sort = off AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _durability text := current_setting('synchronous_commit');
    _ignored text := set_config('lock_timeout', '5000', true)
        || set_config('idle_in_transaction_session_timeout', _patience, true)
        || set_config('client_connection_check_interval', _client_check, true);
    _free bigint;
    _ledger json;
    _rows json;
    _lines json;
BEGIN
    -- DO UPDATE WHERE false locks an existing row without making a new version of it.
    IF cardinality(_keys) > 0 THEN
        INSERT INTO {keys} (queue, sequence_key) SELECT _queue, unnest(_keys)
        ON CONFLICT (queue, sequence_key) DO UPDATE SET next_sequence = NULL WHERE false;
    END IF;
    INSERT INTO {ledger} (recorded, queue, effect_key, message_id)
    SELECT _now, _queue, unnest(_effects), unnest(_ids)
    ON CONFLICT (queue, effect_key) DO UPDATE SET token = NULL WHERE false;
    GET DIAGNOSTICS _free = ROW_COUNT;

    -- LIMIT keeps each lateral query a look-up in an index, whatever the planner believes.
    IF _free < cardinality(_effects) THEN
        SELECT json_agg(json_build_array(
            effect_key, message_id, token, (extract(epoch FROM expires - clock_timestamp()) * 1e6)::bigint))
        INTO _ledger
        FROM unnest(_effects) AS wanted, LATERAL (
            SELECT xmin AS writer, * FROM {ledger} WHERE queue = _queue AND effect_key = wanted LIMIT 1
        ) AS entry
        -- Transaction ids come round again, so an id alone does not tell the rows just made.
        WHERE NOT (writer = pg_current_xact_id()::xid AND recorded = _now);
    END IF;

    PERFORM FROM {waiting} WHERE identity = ANY (_identities) AND queue = _queue;
    IF FOUND THEN
        SELECT json_agg(json_build_array(
            identity, state, attempts, starts, (extract(epoch FROM due - clock_timestamp()) * 1e6)::bigint,
            lease, rank, wake_at, reason, error, owner))
        INTO _rows FROM {waiting} WHERE identity = ANY (_identities) AND queue = _queue;
    END IF;

    IF cardinality(_keys) > 0 THEN
        SELECT json_agg(json_build_array(
            wanted, next_sequence,
            CASE WHEN head.rank IS NOT NULL THEN (
                SELECT rank FROM {waiting} WHERE queue = _queue AND sequence_key = wanted AND rank IS NOT NULL
                ORDER BY rank DESC LIMIT 1
            ) END,
            head.identity, head.rank))
        INTO _lines
        FROM unnest(_keys) AS wanted
        CROSS JOIN LATERAL (
            SELECT next_sequence FROM {keys} WHERE queue = _queue AND sequence_key = wanted LIMIT 1
        ) AS locked
        LEFT JOIN LATERAL (
            SELECT identity, rank FROM {waiting}
            WHERE queue = _queue AND sequence_key = wanted AND rank IS NOT NULL ORDER BY rank, position LIMIT 1
        ) AS head ON true
        WHERE next_sequence IS NOT NULL OR head.rank IS NOT NULL;
    END IF;

    IF coalesce(_ledger, _rows, _lines) IS NULL AND _durability IN ('on', 'off') THEN
        RETURN NULL;
    END IF;
    RETURN json_build_array(_durability, _ledger, _rows, _lines);
END $$;

-- The same for the commonest case, which is cheaper without arrays: one subject with no sequence key,
-- of which nothing is known.
CREATE FUNCTION {lock_subject}(
    _queue text, _effect text, _id text, _identity uuid, _patience text, _client_check text
) RETURNS text LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    _ignored text := set_config('lock_timeout', '5000', true)
        || set_config('idle_in_transaction_session_timeout', _patience, true)
        || set_config('client_connection_check_interval', _client_check, true);
BEGIN
    IF current_setting('synchronous_commit') IN ('on', 'off') THEN
        INSERT INTO {ledger} (recorded, queue, effect_key, message_id) VALUES (now(), _queue, _effect, _id)
        ON CONFLICT DO NOTHING;
        IF FOUND THEN
            PERFORM FROM {waiting} WHERE identity = _identity AND queue = _queue;
            IF NOT FOUND THEN
                RETURN NULL;
            END IF;
            DELETE FROM {ledger} WHERE queue = _queue AND effect_key = _effect;
        END IF;
    END IF;
    RETURN {lock_subjects}(
        _queue, ARRAY[]::text[], ARRAY[_effect], ARRAY[_id], ARRAY[_identity], _patience, _client_check);
END $$;

-- The writes of a commit that carry no message. The transaction holds the locks on all that they touch.
CREATE FUNCTION {settle_subjects}(
    _queue text, _effects text[], _ids text[], _tokens uuid[], _micros bigint[], _freed text[],
    _deleted uuid[], _keys text[], _cursors bigint[], _woken text[]
) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_sort = off AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _name text;
    _head record;
BEGIN
    -- An upsert goes straight to the index, where an update would be a join to plan.
    IF cardinality(_effects) > 0 THEN
        INSERT INTO {ledger} (recorded, queue, effect_key, message_id, token, expires)
        SELECT _now, _queue, unnest(_effects), unnest(_ids), unnest(_tokens),
               _now + unnest(_micros) * interval '1 microsecond'
        ON CONFLICT (queue, effect_key) DO UPDATE SET
            recorded = _now, message_id = excluded.message_id, token = excluded.token, expires = excluded.expires;
    END IF;
    FOREACH _name IN ARRAY _freed LOOP
        DELETE FROM {ledger} WHERE queue = _queue AND effect_key = _name;
    END LOOP;
    IF cardinality(_deleted) > 0 THEN
        DELETE FROM {waiting} WHERE identity = ANY (_deleted) AND queue = _queue;
    END IF;
    IF cardinality(_keys) > 0 THEN
        INSERT INTO {keys} (queue, sequence_key, next_sequence) SELECT _queue, unnest(_keys), unnest(_cursors)
        ON CONFLICT (queue, sequence_key) DO UPDATE SET next_sequence = excluded.next_sequence;
    END IF;
    FOREACH _name IN ARRAY _woken LOOP
        SELECT identity, wake_at INTO _head FROM {waiting}
        WHERE queue = _queue AND sequence_key = _name AND rank IS NOT NULL ORDER BY rank, position LIMIT 1;
        IF _head.wake_at <= coalesce(
            (SELECT next_sequence FROM {keys} WHERE queue = _queue AND sequence_key = _name), 0
        ) THEN
            UPDATE {waiting} SET state = 'ready', due = _now, lease = NULL, wake_at = NULL, deliveries = 0
            WHERE identity = _head.identity AND queue = _queue;
        END IF;
    END LOOP;
END $$;
