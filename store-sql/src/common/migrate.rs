//! Brings the tables up to this release's version.

use async_trait::async_trait;
use onceq_core::{Error, Result};

use super::{Access, Database, Session, params};

#[async_trait]
pub(crate) trait Migrate: Database {
    /// Version 1 comes first. A released one never changes.
    const MIGRATIONS: &[&str];

    /// Whether the table `onceq_migrations` exists.
    async fn is_installed(&self, session: &mut Self::Session) -> Result<bool>;

    /// Keeps other processes from migrating until the session ends, and makes room for the tables.
    async fn prepare(&self, session: &mut Self::Session) -> Result<()>;
}

/// Only reads if the tables are current.
pub(crate) async fn migrate<D: Migrate>(database: &D) -> Result<()> {
    let mut session = database.begin(Access::Read).await?;
    let current = missing(database, &mut session).await?.is_empty();
    session.commit().await?;
    if current {
        return Ok(());
    }

    let mut session = database.begin(Access::Write).await?;
    database.prepare(&mut session).await?;
    for version in missing(database, &mut session).await? {
        session.script(D::MIGRATIONS[version]).await?;
        let sql = "INSERT INTO {migrations} (version, applied) VALUES ($1, {now})";
        session.fetch(sql, params![version + 1]).await?;
    }
    session.commit().await
}

async fn missing<D: Migrate>(database: &D, session: &mut D::Session) -> Result<std::ops::Range<usize>> {
    let (mut found, known) = (0, D::MIGRATIONS.len());
    if database.is_installed(session).await? {
        for mut record in
            session.fetch("SELECT coalesce(max(version), 0) FROM {migrations}", params![]).await?
        {
            found = record.take::<u32>()? as usize;
        }
    }
    if found > known {
        return Err(Error::invalid(format!(
            "the store's tables are at version {found}, and this release knows only version {known}: upgrade onceq"
        )));
    }
    Ok(found..known)
}
