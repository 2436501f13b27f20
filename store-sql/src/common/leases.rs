//! Taking due rows, and keeping or giving up the holds on rows and claims.

use std::collections::HashSet;
use std::time::Duration;

use onceq_core::Result;
use onceq_core::store::{Due, DueRow, Hold, Lease};
use uuid::Uuid;

use super::facts::{self, ROW, WHOLE};
use super::{Access, Database, Param, Session, fitting, params};

/// Rows by their identities (`$1`) and their [`mark`]s (`$2`), in a queue (`$3`).
const HELD_ROWS: &str =
    "identity {in $1} AND CAST(lease AS text) || CAST(identity AS text) {in $2} AND queue = $3";
/// The same for claims, by their effect keys.
const HELD_CLAIMS: &str = "effect_key {in $1} AND CAST(token AS text) || effect_key {in $2} AND queue = $3";

/// A token with what it holds, so that one list can match pairs.
fn mark(hold: &Hold) -> String {
    match hold {
        Hold::Row { identity, token } => format!("{token}{identity}"),
        Hold::Claim { effect_key, token } => format!("{token}{effect_key}"),
    }
}

pub(crate) async fn take_due(
    database: &impl Database,
    queue: &str,
    lease: Lease,
    max_rows: usize,
    max_bytes: usize,
) -> Result<Due> {
    let mut session = database.begin(Access::Lease).await?;
    let sql = "SELECT length(message), identity FROM {waiting} WHERE queue = $1 AND due <= {now}
               ORDER BY due, position LIMIT $2 {skip_locked}";
    let mut found = session.fetch(sql, params![queue, max_rows]).await?;
    found.truncate(fitting(&found, max_bytes)?);
    let identities = found.iter_mut().map(|record| record.take::<u64>().and_then(|_| record.take()));
    let identities: Vec<Uuid> = identities.collect::<Result<_>>()?;

    let mut rows = Vec::new();
    if !identities.is_empty() {
        let sql = format!(
            "UPDATE {{waiting}} SET lease = $3, due = {{now}} + $4 * {{microsecond}}, deliveries = deliveries + 1
             WHERE identity {{in $1}} AND queue = $2 RETURNING identity, deliveries, {ROW}, {WHOLE}"
        );
        let params = params![Param::list(identities.clone()), queue, lease.token, lease.duration];
        let mut taken = facts::index::<Uuid, _>(session.fetch(&sql, params).await?, |record| {
            let (deliveries, row) = (record.take()?, facts::row(record)?);
            let (subject, message) = facts::whole(record)?;
            Ok(DueRow { identity: subject.identity, row, message, deliveries })
        })?;
        rows.extend(identities.iter().filter_map(|identity| taken.remove(identity)));
    }
    let next = next_due(&mut session, queue, identities).await?;
    session.commit().await?;
    Ok(Due { rows, next })
}

/// How long until the first row that is not among `taken` is due.
pub(crate) async fn next_due(
    session: &mut impl Session,
    queue: &str,
    taken: Vec<Uuid>,
) -> Result<Option<Duration>> {
    let others = if taken.is_empty() { "" } else { "AND NOT identity {in $2}" };
    let sql = format!(
        "SELECT due - {{now}} FROM {{waiting}} WHERE queue = $1 AND due IS NOT NULL {others} ORDER BY due LIMIT 1"
    );
    let mut params = params![queue];
    params.extend((!taken.is_empty()).then(|| Param::list(taken)));
    session.fetch(&sql, params).await?.first_mut().map(|record| record.take()).transpose()
}

pub(crate) async fn renew(
    database: &impl Database,
    queue: &str,
    holds: &[Hold],
    duration: Duration,
) -> Result<Vec<bool>> {
    // A claim that seems to have expired sends its message to review, so that renewal must be durable.
    let claims = holds.iter().any(|hold| matches!(hold, Hold::Claim { .. }));
    check(
        database.begin(if claims { Access::Write } else { Access::Lease }).await?,
        queue,
        holds,
        Some(duration),
    )
    .await
}

/// Says which holds still have their token, after extending those that are not locked.
pub(crate) async fn check(
    mut session: impl Session,
    queue: &str,
    holds: &[Hold],
    extension: Option<Duration>,
) -> Result<Vec<bool>> {
    let (mut rows, mut claims) = (Vec::new(), Vec::new());
    for hold in holds {
        match hold {
            Hold::Row { identity, .. } => rows.push((Param::from(*identity), mark(hold))),
            Hold::Claim { effect_key, .. } => claims.push((Param::from(&**effect_key), mark(hold))),
        }
    }
    let tables = [
        (rows, "{waiting}", "due", HELD_ROWS, "CAST(lease AS text) || CAST(identity AS text)"),
        (claims, "{ledger}", "expires", HELD_CLAIMS, "CAST(token AS text) || effect_key"),
    ];
    let mut held = HashSet::new();
    for (wanted, table, end, condition, marks) in tables.into_iter().filter(|table| !table.0.is_empty()) {
        let (names, wanted): (Vec<_>, Vec<_>) = wanted.into_iter().unzip();
        let params = params![Param::List(names), Param::list(wanted), queue];
        if let Some(extension) = extension {
            let sql = format!(
                "UPDATE {table} SET {end} = {{now}} + $4 * {{microsecond}}
                 WHERE {{unlocked}} FROM {table} WHERE {condition} {{end}}"
            );
            session.fetch(&sql, [params.clone(), params![extension]].concat()).await?;
        }
        for mut record in
            session.fetch(&format!("SELECT {marks} FROM {table} WHERE {condition}"), params).await?
        {
            held.insert(record.take::<String>()?);
        }
    }
    session.commit().await?;
    Ok(holds.iter().map(|hold| held.contains(&mark(hold))).collect())
}

pub(crate) async fn hand_back(database: &impl Database, queue: &str, rows: &[(Uuid, Uuid)]) -> Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let sql = format!(
        "UPDATE {{waiting}}
         SET due = {{now}}, lease = NULL, deliveries = CASE WHEN deliveries > 0 THEN deliveries - 1 ELSE 0 END
         WHERE {HELD_ROWS}"
    );
    let identities = Param::list(rows.iter().map(|row| row.0));
    let marks = Param::list(rows.iter().map(|&(identity, token)| mark(&Hold::Row { identity, token })));
    database.once(Access::Lease, &sql, params![identities, marks, queue]).await.map(drop)
}
