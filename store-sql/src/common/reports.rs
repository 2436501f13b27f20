//! The reads that serve the people who operate a queue.

use std::collections::BTreeMap;

use onceq_core::Result;
use onceq_core::store::{Backlog, Decision, Filter, LedgerEntry, Stored};

use super::facts::{self, ROW, WHOLE};
use super::{Access, Database, Param, Record, Session, fitting, params};

/// A statement must say this to use the index `waiting_by_state`.
pub(super) const BY_STATE: &str = "state <> ''";

pub(crate) async fn rows(database: &impl Database, queue: &str, filter: &Filter) -> Result<Vec<Stored>> {
    let mut params = params![filter.max_rows, queue, filter.state.as_str(), filter.after];
    let mut condition = String::new();
    let mut narrow = |test: &str, param| {
        params.push(param);
        condition += &format!("{} AND ", test.replace('?', &format!("${}", params.len())));
    };
    if let Some(reason) = filter.reason {
        narrow("reason = ?", reason.as_str().into());
    }
    if let Some(kind) = &filter.kind {
        narrow("kind = ?", Param::prose(&**kind));
    }
    let order = if filter.ids.is_empty() {
        format!("queue = $2 AND state = $3 AND {BY_STATE} AND position > $4 ORDER BY position")
    } else {
        narrow("message_id {in ?}", Param::list(filter.ids.iter().map(String::as_str)));
        // These expressions fit no index, which keeps the planner from walking a queue to find a few ids.
        "queue || '' = $2 AND state || '' = $3 AND position + 0 > $4 ORDER BY position + 0".to_owned()
    };
    let select =
        |columns: &str| format!("SELECT {columns} FROM {{waiting}} WHERE {condition} {order} LIMIT $1");

    let mut session = database.begin(Access::Read).await?;
    let sizes = session.fetch(&select("length(message)"), params.clone()).await?;
    params[0] = fitting(&sizes, filter.max_bytes)?.into();
    let records = session.fetch(&select(&format!("position, since, {ROW}, {WHOLE}")), params).await?;
    session.commit().await?;
    each(records, |record| {
        let (position, since, row) = (record.take()?, record.take()?, facts::row(record)?);
        let (subject, message) = facts::whole(record)?;
        Ok(Stored { subject, row, message, position, since })
    })
}

pub(crate) async fn decisions(database: &impl Database, queue: &str, id: &str) -> Result<Vec<Decision>> {
    let sql = "SELECT action, reason, CAST(skipped_gap AS integer), note, replaced_body, decided
               FROM {decisions} WHERE queue = $1 AND message_id = $2 ORDER BY position";
    each(database.once(Access::Read, sql, params![queue, id]).await?, |record| {
        Ok(Decision {
            id: id.to_owned(),
            action: record.take::<String>()?.parse()?,
            reason: facts::reason(&record.take::<String>()?),
            skipped_gap: record.take()?,
            note: record.take()?,
            replaced_body: record.take()?,
            time: record.take()?,
        })
    })
}

pub(crate) async fn backlog(database: &impl Database, queue: Option<&str>) -> Result<Vec<Backlog>> {
    let only = if queue.is_some() { "queue = $1" } else { "true" };
    let params: Vec<Param> = queue.into_iter().map(Into::into).collect();
    let waiting = format!(
        "SELECT queue, count(due) FILTER (WHERE NOT overtaken), count(*) FILTER (WHERE state = 'behind' OR overtaken),
                count(DISTINCT sequence_key) FILTER (WHERE rank IS NOT NULL),
                count(*) FILTER (WHERE state = 'review'), {{now}} - min(since) FILTER (WHERE state = 'review')
         FROM (SELECT queue, due, state, sequence_key, rank, since, CASE WHEN state = 'gap' AND due IS NOT NULL
                   THEN (SELECT 1 FROM {{waiting}} AS ahead WHERE ahead.queue = own.queue
                         AND ahead.sequence_key = own.sequence_key AND ahead.rank < own.rank LIMIT 1)
               END IS NOT NULL AS overtaken
               FROM {{waiting}} AS own WHERE {BY_STATE} AND {only}) AS judged
         GROUP BY queue"
    );
    let outbox = format!(
        "SELECT queue, count(*)
         FROM (SELECT namespace || coalesce('.' || queue, '') AS queue FROM {{outbox}}) AS qualified
         WHERE {only} GROUP BY queue"
    );
    let mut session = database.begin(Access::Read).await?;
    let waiting = session.fetch(&waiting, params.clone()).await?;
    let outbox = session.fetch(&outbox, params).await?;
    session.commit().await?;

    let mut queues = BTreeMap::new();
    for mut record in waiting {
        let backlog = Backlog {
            queue: record.take()?,
            waiting: record.take()?,
            behind: record.take()?,
            blocked_keys: record.take()?,
            review: record.take()?,
            oldest_review: record.take()?,
            outbox: 0,
        };
        queues.insert(backlog.queue.clone(), backlog);
    }
    for mut record in outbox {
        let queue: String = record.take()?;
        queues.entry(queue.clone()).or_insert(Backlog { queue, ..Backlog::default() }).outbox =
            record.take()?;
    }
    Ok(queues.into_values().collect())
}

pub(crate) async fn ledger_entry(
    database: &impl Database,
    queue: &str,
    effect_key: &str,
) -> Result<Option<LedgerEntry>> {
    let sql =
        "SELECT message_id, recorded, expires - {now} FROM {ledger} WHERE queue = $1 AND effect_key = $2";
    let entries = each(database.once(Access::Read, sql, params![queue, effect_key]).await?, |record| {
        Ok(LedgerEntry { message_id: record.take()?, time: record.take()?, claim: record.take()? })
    });
    Ok(entries?.pop())
}

fn each<T>(records: Vec<Record>, read: impl Fn(&mut Record) -> Result<T>) -> Result<Vec<T>> {
    records.into_iter().map(|mut record| read(&mut record)).collect()
}
