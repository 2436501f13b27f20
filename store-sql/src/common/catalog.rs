//! The topology tables: one that people write, and one row per namespace that reconcilers write.

use std::fmt::Debug;

use async_trait::async_trait;
use onceq_core::Result;
use onceq_core::backend::Existing;
use onceq_core::store::{Catalog, Contents};
use onceq_core::topology::Entry;

use super::{Access, Database, Record, Session, params};

#[derive(Debug)]
pub(crate) struct Tables<D>(pub(crate) D);

#[async_trait]
impl<D: Database + Debug + Send + 'static> Catalog for Tables<D> {
    async fn version(&self, namespace: &str) -> Result<u64> {
        let sql = "SELECT version FROM {topology_state} WHERE namespace = $1";
        self.0.once(Access::Read, sql, params![namespace]).await?.pop().map_or(Ok(0), |mut row| row.take())
    }

    async fn read(&self, namespace: &str) -> Result<Contents> {
        let mut session = self.0.begin(Access::Read).await?;
        let sql =
            "SELECT coalesce(max(version), 0), {now}, max(state) FROM {topology_state} WHERE namespace = $1";
        let mut contents = Contents::default();
        for mut record in session.fetch(sql, params![namespace]).await? {
            (contents.version, contents.now, contents.state) =
                (record.take()?, record.take()?, record.take()?);
        }
        let sql = "SELECT system, queue, kind, ordered, existing, existing_group, remove
                   FROM {topology} WHERE namespace = $1 ORDER BY system, queue, kind";
        let entries = session.fetch(sql, params![namespace]).await?;
        session.commit().await?;
        contents.entries = entries.into_iter().map(entry).collect::<Result<_>>()?;
        Ok(contents)
    }

    async fn declare(&self, namespace: &str, entries: &[Entry]) -> Result<()> {
        let mut session = self.0.begin(Access::Write).await?;
        // This lock comes first, so that two lists in different orders cannot deadlock.
        let sql = "INSERT INTO {topology_state} AS old (namespace, version) VALUES ($1, 1)
                   ON CONFLICT (namespace) DO UPDATE SET version = old.version + 1";
        session.fetch(sql, params![namespace]).await?;
        for Entry { system, queue, kind, ordered, existing, remove } in entries {
            let sql = "INSERT INTO {topology} (namespace, system, queue, kind, ordered, existing, existing_group, remove)
                       VALUES ($1, $2, $3, $4, $5 <> 0, $6, $7, $8 <> 0)
                       ON CONFLICT (namespace, system, queue, kind) DO UPDATE
                       SET ordered = excluded.ordered, existing = excluded.existing,
                           existing_group = excluded.existing_group, remove = excluded.remove";
            let kind = kind.as_deref().unwrap_or_default();
            let queue = if queue == kind { "" } else { queue };
            let (name, group) = existing.clone().map(|Existing { name, group }| (name, group)).unzip();
            let params = params![namespace, &**system, queue, kind, *ordered, name, group.flatten(), *remove];
            session.fetch(sql, params).await?;
        }
        session.commit().await
    }

    async fn record(&self, namespace: &str, version: u64, state: &str) -> Result<bool> {
        let sql = if version == 0 {
            "INSERT INTO {topology_state} (namespace, version, state) VALUES ($1, $2 + 1, $3)
             ON CONFLICT DO NOTHING RETURNING version"
        } else {
            "UPDATE {topology_state} SET version = version + 1, state = $3
             WHERE namespace = $1 AND version = $2 RETURNING version"
        };
        Ok(!self.0.once(Access::Write, sql, params![namespace, version, state]).await?.is_empty())
    }
}

fn entry(mut record: Record) -> Result<Entry> {
    let (system, queue, kind): (_, String, String) = (record.take()?, record.take()?, record.take()?);
    let (ordered, name, group): (_, Option<_>, _) = (record.take()?, record.take()?, record.take()?);
    Ok(Entry {
        system,
        queue: if queue.is_empty() { kind.clone() } else { queue },
        kind: Some(kind).filter(|kind| !kind.is_empty()),
        ordered,
        existing: name.map(|name| Existing { name, group }),
        remove: record.take()?,
    })
}
