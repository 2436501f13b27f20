//! The report for a terminal: plain text in 100 columns, which needs no colour.

use comfy_table::{ContentArrangement, Table, presets};

use super::Report;
use super::tables::{LIMITS, Row, SPEEDS};
use super::tally::LEGEND;
use super::text::{plain, plain_lines};

const WIDTH: u16 = 100;

/// What matters most comes last, where the terminal stops.
pub(super) fn render(report: &Report) -> String {
    let mut parts = vec![matrix(report)];
    parts.push(table(LEGEND.map(|(verdict, meaning)| vec![verdict.label().into(), meaning.into()])));
    parts.extend(measures(report));
    parts.extend(report.failures().map(|cell| {
        let mut lines = vec![format!("FAILED {} on {}", cell.scenario, cell.broker)];
        lines.extend([&cell.how, &cell.counts()].map(|line| format!("  {line}")));
        lines.extend(plain_lines(&cell.evidence).map(|line| format!("  | {line}")));
        let story: Vec<_> = lines.iter().map(|line| wrap(line)).collect();
        format!("{}\n  Repeat: {}", story.join("\n"), plain(&report.repeat(cell)))
    }));
    let servers = report.findings.brokers.iter().map(|it| vec![it.name.clone(), it.provenance()]);
    parts.push(table(servers.chain([vec!["stores".into(), report.stores()]])));
    parts.extend(needs(report));
    parts.push(format!("{}\n{}", wrap(&report.scope()), wrap(&report.outcome())));
    parts.join("\n\n")
}

/// One table, so that the columns of every section line up.
fn matrix(report: &Report) -> String {
    let mut rows = Vec::new();
    for group in report.groups() {
        rows.push(report.header(&group[0].group.to_uppercase()));
        rows.extend(group.iter().map(|scenario| report.verdicts(scenario)));
        rows.push(Row::new());
    }
    rows.push(report.header("BY PROMISE"));
    rows.extend(report.promises().iter().map(|promise| {
        let verdicts = promise.tallies.iter().map(|tally| tally.verdict().label().into());
        [promise.name.into()].into_iter().chain(verdicts).collect()
    }));
    table(rows)
}

fn measures(report: &Report) -> Option<String> {
    let speeds = report.measured(SPEEDS);
    let caveat = if speeds.is_empty() { String::new() } else { format!("\n{}", report.speed_caveat()) };
    let rows = [vec![report.header("MEASURED")], speeds, report.measured(LIMITS)].concat();
    (rows.len() > 1).then(|| table(rows) + &caveat)
}

fn needs(report: &Report) -> Option<String> {
    let lines = report.needs.iter().flat_map(|fit| {
        let answers = fit.answers.iter().map(|answer| format!("  {}: {answer}", answer.need));
        let caveats = fit.caveats.iter().map(|caveat| format!("  {caveat}"));
        [format!("{} {}", fit.broker, fit.label())].into_iter().chain(answers).chain(caveats)
    });
    lines.map(|line| wrap(&line)).reduce(|text, line| text + "\n" + &line)
}

fn table(rows: impl IntoIterator<Item = Row>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_content_arrangement(ContentArrangement::Dynamic).set_width(WIDTH);
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| plain(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

fn wrap(line: &str) -> String {
    let options = textwrap::Options::new(WIDTH.into()).word_splitter(textwrap::WordSplitter::NoHyphenation);
    let indent = if line.starts_with("  | ") { "  |   " } else { "    " };
    textwrap::fill(&plain(line), options.subsequent_indent(indent))
}
