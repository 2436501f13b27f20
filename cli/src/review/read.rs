//! `review list` and `review show`, which print records a page at a time.

use std::collections::HashSet;

use anyhow::Result;
use clap::value_parser;
use onceq::{Record, Review};
use serde::Serialize;

use super::record::{self, Past, View};
use super::{Selection, desk};
use crate::options::Global;
use crate::output;

#[derive(clap::Args)]
pub(crate) struct List {
    #[command(flatten)]
    selection: Selection,
    /// Print at most this many; stderr then says how to go on
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    limit: Option<u32>,
    /// Go on where a list with --limit stopped
    #[arg(long, value_name = "CURSOR", default_value_t = 0, hide_default_value = true)]
    after: u64,
}

impl List {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let review = desk::open(global, &self.selection.queue).await?;
        let limit = self.limit.map_or(usize::MAX, |limit| limit as usize);
        let mut pages = Pages::new(&review, &self.selection, self.after, limit);
        let (mut array, mut heading) = (Array::default(), Some(record::COLUMNS.map(String::from)));
        while let Some(records) = pages.next().await? {
            if global.json {
                records.iter().try_for_each(|record| array.push(&View::new(record, None)))?;
            } else {
                output::print_table(heading.take().into_iter().chain(records.iter().map(record::row)))?;
            }
        }
        if global.json {
            array.close()?;
        } else if heading.is_some() && self.selection.ids.is_empty() {
            output::note("no records");
        }
        match pages.after {
            Some(_) if output::reader_left() => {}
            Some(after) => output::note(format_args!("there are more records: go on with --after {after}")),
            None if self.after == 0 => self.selection.ensure_found(&pages.found)?,
            None => {}
        }
        Ok(())
    }
}

pub(super) async fn show(global: &Global, selection: &Selection) -> Result<()> {
    selection.require()?;
    let review = desk::open(global, &selection.queue).await?;
    let has_store = global.store_url().is_some();
    let decisions = async |id: &str| if has_store { review.decisions(id).await } else { Ok(Vec::new()) };
    let (mut pages, mut array) = (Pages::new(&review, selection, 0, usize::MAX), Array::default());
    while let Some(records) = pages.next().await? {
        for record in &records {
            let decisions = decisions(&record.message.id).await?;
            let view = View::new(record, Some(&decisions));
            if global.json { array.push(&view)? } else { view.print()? }
        }
    }
    if pages.after.is_some() {
        return Ok(());
    }
    // Decisions outlive their record, and say where it went.
    for id in selection.missing(&pages.found) {
        let decisions = decisions(id).await?;
        if !decisions.is_empty() {
            let past = Past::new(id, &decisions);
            if global.json { array.push(&past)? } else { past.print()? }
        }
    }
    if global.json {
        array.close()?;
    }
    selection.ensure_found(&pages.found)
}

struct Pages<'a> {
    review: &'a Review,
    selection: &'a Selection,
    /// `None` after the last page.
    after: Option<u64>,
    left: usize,
    /// The ids so far, if the selection is by id.
    found: HashSet<String>,
}

impl<'a> Pages<'a> {
    fn new(review: &'a Review, selection: &'a Selection, after: u64, limit: usize) -> Self {
        Self { review, selection, after: Some(after), left: limit, found: HashSet::new() }
    }

    /// The next records, while there are any and someone reads them.
    async fn next(&mut self) -> Result<Option<Vec<Record>>> {
        while let Some(after) = self.after.filter(|_| self.left > 0 && !output::reader_left()) {
            let page = self.review.page(&self.selection.select(), after, self.left).await?;
            (self.after, self.left) = (page.next, self.left - page.records.len());
            if !self.selection.ids.is_empty() {
                self.found.extend(page.records.iter().map(|record| record.message.id.clone()));
            }
            if !page.records.is_empty() {
                return Ok(Some(page.records));
            }
        }
        Ok(None)
    }
}

/// A JSON array that is printed as it grows, an element to a line.
#[derive(Default)]
struct Array {
    /// It is held back until it is known whether a comma follows.
    last: Option<String>,
}

impl Array {
    fn push(&mut self, element: &impl Serialize) -> Result<()> {
        match self.last.replace(output::json(element)?) {
            Some(previous) => output::print(format_args!("{previous},")),
            None => output::print("["),
        }
    }

    fn close(self) -> Result<()> {
        output::print(self.last.map_or("[]".into(), |last| last + "\n]"))
    }
}
