//! The report in Markdown, and the page on choosing a broker, which is made of the same sections.

use super::Report;
use super::tables::{LIMITS, Row, SPEEDS};
use super::tally::{HOW_PROMISES_ARE_SUMMED, LEGEND};
use super::text::{plain, plain_lines};
use crate::{Cell, ScenarioInfo, Verdict};

const GUIDE: &str = "\
The [contract](contract.md) is the same on every broker. This page shows which promises each broker keeps
by itself, and what onceq adds. `scripts/choosing-a-broker` writes it from a run of the
[conformance suite](conformance.md). To weigh your own needs, on your own servers too:

```sh
onceq conformance --needs order,delay=1h,size=2MiB --out report
```

`report/report.html` then has each cell's evidence, and charts of speed.";

pub(super) fn render(report: &Report) -> String {
    let mut page = Page::new("onceq conformance");
    page.paragraph(&format!("{} {}", report.scope(), report.outcome()));
    page.servers(report);
    page.needs(report);
    page.promises(report);
    page.failures(report);
    let speeds = report.measured(SPEEDS);
    if page.section("Measured", report.header(""), [speeds.clone(), report.measured(LIMITS)].concat())
        && !speeds.is_empty()
    {
        page.paragraph(report.speed_caveat());
    }
    page.bare(report);
    page.matrix(report);
    page.heading(2, "Evidence");
    for scenario in &report.findings.scenarios {
        page.scenario(scenario);
        let row = |cell: &Cell| {
            let evidence = plain_lines(&cell.evidence).collect::<Vec<_>>().join("; ");
            vec![cell.broker.clone(), cell.verdict.label().into(), cell.how.clone(), evidence]
        };
        page.table(words(["Broker", "Verdict", "How", "Observed"]), report.row(scenario).map(row));
    }
    page.finish()
}

/// It leaves out speed, which says more about the machine than about the broker.
pub(super) fn guide(report: &Report) -> String {
    let mut page = Page::new("Choosing a broker");
    page.0.push(GUIDE.into());
    page.promises(report);
    page.failures(report);
    page.section("Limits", report.header(""), report.measured(LIMITS));
    page.bare(report);
    let gaps = report.findings.scenarios.iter().flat_map(|scenario| report.row(scenario));
    let gaps = gaps.filter(|cell| matches!(cell.verdict, Verdict::Unsupported | Verdict::NotRun));
    let gaps: Vec<_> = gaps.collect();
    let gaps =
        gaps.chunk_by(|one, next| (&one.scenario, &one.how) == (&next.scenario, &next.how)).map(|alike| {
            let brokers: Vec<_> = alike.iter().map(|cell| cell.broker.as_str()).collect();
            words([&alike[0].scenario, &brokers.join(", "), alike[0].verdict.label(), &alike[0].how])
        });
    page.section("Unsupported or not run", words(["Scenario", "Brokers", "Verdict", "Why"]), gaps.collect());
    page.matrix(report);
    page.servers(report);
    page.paragraph(&format!("{} {}", report.scope(), report.outcome()));
    page.finish()
}

/// Blocks of Markdown. Its methods take plain text.
struct Page(Vec<String>);

impl Page {
    fn new(title: &str) -> Self {
        Self(vec![format!("# {title}")])
    }

    fn finish(self) -> String {
        self.0.join("\n\n") + "\n"
    }

    fn heading(&mut self, level: usize, text: &str) {
        self.0.push(format!("{} {}", "#".repeat(level), escape(text)));
    }

    /// `text` must begin with our own words, since a dash or a number there would start a list.
    fn paragraph(&mut self, text: &str) {
        self.0.push(escape(text));
    }

    fn code(&mut self, lines: impl Iterator<Item = String>) {
        let text = lines.collect::<Vec<_>>().join("\n");
        let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or_default();
        let fence = "`".repeat(longest.max(2) + 1);
        self.0.push(format!("{fence}text\n{text}\n{fence}"));
    }

    fn table(&mut self, header: Row, rows: impl IntoIterator<Item = Row>) {
        let line =
            |row: Row| format!("| {} |", row.iter().map(|it| escape(it)).collect::<Vec<_>>().join(" | "));
        let rule = "|---".repeat(header.len()) + "|";
        let lines = [line(header), rule].into_iter().chain(rows.into_iter().map(line));
        self.0.push(lines.collect::<Vec<_>>().join("\n"));
    }

    /// A table under a heading, or nothing if it has no rows.
    fn section(&mut self, title: &str, header: Row, rows: Vec<Row>) -> bool {
        let shown = !rows.is_empty();
        if shown {
            self.heading(2, title);
            self.table(header, rows);
        }
        shown
    }

    fn scenario(&mut self, scenario: &ScenarioInfo) {
        self.heading(3, &scenario.name);
        self.paragraph(&format!(
            "Do: {}. Expect: {}.",
            sentence(&scenario.action),
            sentence(&scenario.expects)
        ));
    }

    fn servers(&mut self, report: &Report) {
        let rows = report.findings.brokers.iter().map(|it| vec![it.name.clone(), it.provenance()]);
        let rows = rows.chain([words(["stores", &report.stores()])]);
        self.section("Servers", words(["Name", "Server"]), rows.collect());
    }

    fn needs(&mut self, report: &Report) {
        let rows = report.needs.iter().flat_map(|fit| {
            let answers = fit.answers.iter().map(|it| words(["", &it.need, &it.to_string()]));
            [words([&format!("{} {}", fit.broker, fit.label()), "", &fit.caveats.join(" ")])]
                .into_iter()
                .chain(answers)
        });
        self.section("Needs", words(["Broker", "Need", "Answer"]), rows.collect());
    }

    fn promises(&mut self, report: &Report) {
        let rows = report.promises().into_iter().map(|promise| {
            let cells = promise.tallies.iter().map(|tally| match (tally.verdict().label(), tally.score()) {
                (label, Some(score)) => format!("{label} {score}"),
                (label, None) => label.into(),
            });
            [format!("{}: {}", promise.name, promise.meaning)].into_iter().chain(cells).collect()
        });
        if self.section("Promises", report.line("Promise", |broker| broker.label()), rows.collect()) {
            self.paragraph(HOW_PROMISES_ARE_SUMMED);
        }
        self.table(words(["Verdict", "Meaning"]), LEGEND.map(|(it, meaning)| words([it.label(), meaning])));
    }

    fn failures(&mut self, report: &Report) {
        if report.failures().next().is_some() {
            self.heading(2, "Failures");
        }
        for cell in report.failures() {
            self.heading(3, &format!("{} on {}", cell.scenario, cell.broker));
            self.paragraph(&format!("Failed: {} ({})", cell.how, cell.counts()));
            if !cell.evidence.is_empty() {
                self.code(plain_lines(&cell.evidence));
            }
            self.paragraph("To repeat it:");
            self.code([plain(&report.repeat(cell))].into_iter());
        }
    }

    fn bare(&mut self, report: &Report) {
        let scenarios = report.bare_scenarios();
        if !scenarios.is_empty() {
            self.heading(2, "The bare broker, and what onceq adds");
        }
        for scenario in scenarios {
            self.scenario(scenario);
            let rows = report.row(scenario).filter_map(|cell| {
                let with = format!("{}: {}", cell.verdict.label(), cell.how);
                Some(words([&cell.broker, cell.bare.as_ref()?, &with]))
            });
            self.table(words(["Broker", "Without the engine", "With onceq"]), rows);
        }
    }

    fn matrix(&mut self, report: &Report) {
        self.heading(2, "Scenarios");
        for group in report.groups() {
            self.table(report.header(&group[0].group), group.iter().map(|it| report.verdicts(it)));
        }
    }
}

fn words<const N: usize>(cells: [&str; N]) -> Row {
    cells.map(Into::into).into()
}

fn sentence(text: &str) -> &str {
    text.trim_end_matches('.')
}

/// Text that no renderer takes for markup, a link, a mention or a formula.
fn escape(text: &str) -> String {
    let mut safe = String::new();
    for c in plain(text).chars() {
        if r"\`*_[]<>|#~&@$".contains(c) {
            safe.push('\\');
        }
        safe.push(c);
    }
    safe.replace("://", r"\://").replace("www.", r"www\.")
}
