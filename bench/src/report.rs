//! Turns runs into rows, and rows into Markdown.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::runner::Results;
use crate::trial::{Broker, Sample};
use crate::workloads::{Entry, Figure, Role, Workload};

#[derive(Serialize)]
pub struct Row {
    pub workload: &'static str,
    pub broker: Broker,
    ours: Option<f64>,
    best_other: Option<f64>,
    pub best_other_name: Option<&'static str>,
    /// Above 1, onceq is ahead, also where less is better.
    pub ratio: Option<f64>,
    unit: &'static str,
    target: &'static str,
    contenders: Vec<Standing>,
}

#[derive(Serialize)]
struct Standing {
    name: &'static str,
    #[serde(skip)]
    role: Role,
    /// The median, unless a run failed.
    value: Option<f64>,
    runs: Vec<f64>,
    /// The range of the runs, as a share of their median.
    spread: Option<f64>,
    /// The median of every figure, such as `cpu_us`: the client's CPU time for each message.
    figures: BTreeMap<String, f64>,
    note: Option<String>,
    failed: bool,
}

impl Standing {
    fn new(entry: &Entry, figure: Figure, results: &Results) -> Self {
        let results = results.get(&entry.trial.key()).map_or(&[][..], Vec::as_slice);
        let failure = results.iter().find_map(|result| result.as_ref().err());
        let samples: Vec<&Sample> = results.iter().flatten().collect();
        let values =
            |name: &str| samples.iter().filter_map(|sample| sample.figures.get(name).copied()).collect();
        let names = samples.iter().flat_map(|sample| sample.figures.keys());
        let figures = names.filter_map(|name| Some((name.clone(), median(values(name))?))).collect();
        let runs: Vec<f64> = values(figure.name);
        let value = median(runs.clone()).filter(|_| failure.is_none());
        let range = runs.iter().fold(0.0, |most, a| runs.iter().fold(most, |most: f64, b| most.max(a - b)));
        let cut_off = samples.iter().find_map(|sample| sample.cut_off_at).map(|done| {
            format!("cut off at {done} of {} messages; the figure is for those", entry.trial.load.messages)
        });
        let refusal = entry.trial.contender.refusal(&entry.trial).map(|why| format!("not run: {why}"));
        Self {
            name: entry.who,
            role: entry.role,
            value,
            spread: value.filter(|_| runs.len() > 1).map(|value| range / value),
            runs,
            figures,
            note: refusal.or(failure.map(|why| format!("failed: {why}"))).or(cut_off),
            failed: failure.is_some(),
        }
    }

    fn text(&self) -> Option<String> {
        let spread = self.spread.map(|spread| format!(" ±{:.0}%", 50.0 * spread)).unwrap_or_default();
        Some(format!("{}{spread}", number(self.value?)))
    }
}

impl Row {
    pub fn new(workload: &Workload, results: &Results) -> Self {
        let Workload { name, broker, figure, target, .. } = *workload;
        let contenders: Vec<_> =
            workload.entries.iter().map(|entry| Standing::new(entry, figure, results)).collect();
        let merit = |value: f64| if figure.more_is_better { value } else { 1.0 / value };
        let best = |role| {
            let standings = contenders.iter().filter(|standing| standing.role == role);
            let values = standings.filter_map(|standing| Some((standing.value?, standing.name)));
            values.max_by(|a, b| merit(a.0).total_cmp(&merit(b.0))).unzip()
        };
        let ((ours, _), (best_other, best_other_name)) = (best(Role::Ours), best(Role::Other));
        let ratio = ours.zip(best_other).map(|(ours, other)| merit(ours) / merit(other));
        Self {
            workload: name,
            broker,
            ours,
            best_other,
            best_other_name,
            ratio,
            unit: figure.unit,
            target,
            contenders,
        }
    }

    /// Whether one of onceq's own runs stalled or gave a wrong result.
    pub fn has_fault(&self) -> bool {
        self.contenders.iter().any(|standing| standing.failed && standing.name.starts_with("onceq"))
    }
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some(values.get(values.len() / 2)?.midpoint(values[(values.len() - 1) / 2]))
}

pub fn number(value: f64) -> String {
    if value < 100.0 {
        return format!("{value:.2}");
    }
    let digits = format!("{value:.0}").into_bytes();
    digits.rchunks(3).rev().map(String::from_utf8_lossy).collect::<Vec<_>>().join(",")
}

pub fn markdown(rows: &[Row]) -> String {
    let mut text =
        String::from("| workload | broker | unit | onceq | best other | ratio | target | the rest |\n");
    text += "|---|---|---|--:|--:|--:|---|---|\n";
    let mut notes = BTreeSet::new();
    for row in rows {
        let (mut ours, mut best, mut rest) = (String::new(), String::new(), Vec::new());
        for standing in &row.contenders {
            let Standing { name, role, note, failed, .. } = standing;
            let mark = if note.is_some() { " (see below)" } else { "" };
            let value = standing.text().unwrap_or_else(|| if *failed { "failed" } else { "not run" }.into());
            match role {
                Role::Ours => ours = format!("{value}{mark}"),
                _ if row.best_other_name == Some(name) => best = format!("{name} {value}{mark}"),
                _ => rest.push(format!("{name} {value}{mark}")),
            }
            notes.extend(note.iter().map(|note| match note.starts_with("not run") {
                true => format!("\n- {name}: {note}"),
                false => format!("\n- {name} in {} on {}: {note}", row.workload, row.broker.name()),
            }));
        }
        let (ratio, rest) = (row.ratio.map(number).unwrap_or_default(), rest.join("; "));
        let cells = [row.workload, row.broker.name(), row.unit, &ours, &best, &ratio, row.target, &rest];
        text += &format!("| {} |\n", cells.join(" | "));
    }
    text + &String::from_iter(notes)
}
