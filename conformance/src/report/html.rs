//! The report as one page, which loads nothing and runs no script.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::tables::{LIMITS, SPEEDS};
use super::tally::{HOW_PROMISES_ARE_SUMMED, LEGEND};
use super::text::{plain, plain_lines};
use super::{Report, chart};
use crate::{BrokerFindings, Cell, Fit, ScenarioInfo, Verdict};

const STYLE: &str = include_str!("style.css");
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

pub(super) fn render(report: &Report) -> String {
    let sections = [
        ("needs", "Your needs", needs(report)),
        ("failures", "Failures", failures(report)),
        ("promises", "Promises", promises(report)),
        ("measured", "Measured", measured(report)),
        ("bare", "The bare broker, and what onceq adds", bare(report)),
        ("scenarios", "Every scenario", Some(matrix(report))),
    ];
    let sections: Vec<_> =
        sections.into_iter().filter_map(|(id, title, body)| Some((id, title, body?))).collect();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                title { "onceq conformance" }
                style { (PreEscaped(STYLE)) }
            }
            body style={ "--brokers: " (report.findings.brokers.len().max(1)) } {
                header {
                    h1 { "Which promises hold on which broker" }
                    p.lead { (report.outcome()) }
                    p.muted { (plain(&report.scope())) }
                    nav { @for (id, title, _) in &sections { a href={ "#" (id) } { (title) } } }
                }
                main {
                    .cards.servers { @for broker in &report.findings.brokers { (server(report, broker)) } }
                    p.muted { "Stores: " (plain(&report.stores())) }
                    @for (id, title, body) in &sections { section id=(id) { h2 { (title) } (body) } }
                }
            }
        }
    };
    page.into_string()
}

fn class(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Native => "native",
        Verdict::Emulated => "emulated",
        Verdict::Unsupported => "unsupported",
        Verdict::Failed => "failed",
        Verdict::NotRun => "not-run",
    }
}

fn chip(verdict: Verdict) -> Markup {
    html! { span.chip.(class(verdict)) { (verdict.label()) } }
}

fn server(report: &Report, broker: &BrokerFindings) -> Markup {
    let tally = report.tally(broker, |_| true);
    html! {
        .card.absent[broker.not_run.is_some()] {
            h3 { (plain(&broker.name)) }
            p.muted { (plain(&broker.provenance())) }
            @if broker.not_run.is_none() {
                .shares aria-hidden="true" {
                    @for (verdict, _) in LEGEND {
                        @let share = format!("flex: {}", tally.count(verdict));
                        i.(class(verdict)) title=(verdict.label()) style=(share) {}
                    }
                }
                p { (tally) }
            }
        }
    }
}

fn needs(report: &Report) -> Option<Markup> {
    report.needs.first()?;
    Some(html! { .cards { @for it in &report.needs { (fit(it)) } } })
}

fn fit(fit: &Fit) -> Markup {
    let verdict = match (fit.fits, fit.answers.is_empty()) {
        (true, _) => Verdict::Native,
        (false, false) => Verdict::Failed,
        (false, true) => Verdict::NotRun,
    };
    html! {
        .card {
            h3 { (plain(&fit.broker)) " " span.chip.(class(verdict)) { (fit.label()) } }
            dl {
                @for answer in &fit.answers {
                    dt { code { (plain(&answer.need)) } }
                    dd { (plain(&answer.to_string())) }
                }
            }
            @for caveat in &fit.caveats { p.muted { (plain(caveat)) } }
        }
    }
}

fn failures(report: &Report) -> Option<Markup> {
    report.failures().next()?;
    Some(html! {
        @for cell in report.failures() {
            .card.failure {
                h3 { (plain(&cell.scenario)) " on " (plain(&cell.broker)) }
                (evidence(report, cell))
            }
        }
    })
}

fn evidence(report: &Report, cell: &Cell) -> Markup {
    html! {
        p { (plain(&cell.how)) }
        @if let Some(bare) = &cell.bare { p { span.muted { "Without the engine: " } (plain(bare)) } }
        @if !matches!(cell.verdict, Verdict::NotRun | Verdict::Unsupported) {
            p.muted { (plain(&cell.counts())) }
        }
        @if !cell.evidence.is_empty() { pre { @for line in plain_lines(&cell.evidence) { (line) "\n" } } }
        @if cell.verdict == Verdict::Failed { p { "Repeat: " code { (plain(&report.repeat(cell))) } } }
    }
}

fn columns(report: &Report, first: &str) -> Markup {
    html! {
        .row.head role="row" {
            span role="columnheader" { (first) }
            @for broker in &report.findings.brokers {
                span role="columnheader" {
                    (plain(&broker.name))
                    @if broker.emulator { small { "emulator" } }
                }
            }
        }
    }
}

fn promises(report: &Report) -> Option<Markup> {
    let promises = report.promises();
    promises.first()?;
    Some(html! {
        .sheet role="table" {
            (columns(report, "Promise"))
            @for promise in &promises {
                .row role="row" {
                    span role="rowheader" { b { (promise.name) } small { (promise.meaning) } }
                    @for tally in &promise.tallies {
                        span role="cell" title=(tally) {
                            (chip(tally.verdict()))
                            small { (tally.score().unwrap_or_default()) }
                        }
                    }
                }
            }
        }
        p.muted { (HOW_PROMISES_ARE_SUMMED) }
        dl.legend { @for (verdict, meaning) in LEGEND { dt { (chip(verdict)) } dd { (meaning) } } }
    })
}

fn measured(report: &Report) -> Option<Markup> {
    let (charts, rows) = (chart::all(report), [report.measured(SPEEDS), report.measured(LIMITS)].concat());
    rows.first()?;
    Some(html! {
        @if !charts.is_empty() {
            p.notice[report.debug_build].muted[!report.debug_build] { (report.speed_caveat()) }
            .cards.charts { @for chart in charts { (chart) } }
        }
        .sheet.figures role="table" {
            (columns(report, "Measure"))
            @for row in &rows {
                .row role="row" { @for cell in row { span role="cell" { (plain(cell)) } } }
            }
        }
    })
}

fn bare(report: &Report) -> Option<Markup> {
    let scenarios = report.bare_scenarios();
    scenarios.first()?;
    Some(html! {
        @for scenario in scenarios {
            .card.bare {
                h3 { (plain(&scenario.name)) }
                p.muted { (plain(&scenario.action)) }
                table {
                    thead { tr { th { "Broker" } th { "Without the engine" } th { "With onceq" } } }
                    @for cell in report.row(scenario) {
                        @if let Some(bare) = &cell.bare {
                            tr {
                                th scope="row" { (plain(&cell.broker)) }
                                td { (plain(bare)) }
                                td { (chip(cell.verdict)) " " (plain(&cell.how)) }
                            }
                        }
                    }
                }
            }
        }
    })
}

fn matrix(report: &Report) -> Markup {
    html! {
        p.muted { "Open a row for its evidence." }
        .sheet {
            (columns(report, "Scenario"))
            @for group in report.groups() {
                h3.group { (plain(&group[0].group)) }
                @for it in group { (scenario(report, it)) }
            }
        }
    }
}

fn scenario(report: &Report, scenario: &ScenarioInfo) -> Markup {
    html! {
        details {
            summary.row {
                span { (plain(&scenario.name)) }
                @for broker in &report.findings.brokers {
                    span title=(plain(&broker.name)) { (chip(report.verdict(broker, scenario))) }
                }
            }
            dl.story {
                dt { "Do" } dd { (plain(&scenario.action)) }
                dt { "Expect" } dd { (plain(&scenario.expects)) }
                @for cell in report.row(scenario) {
                    dt.broker { (plain(&cell.broker)) " " (chip(cell.verdict)) }
                    dd.broker { (evidence(report, cell)) }
                }
            }
        }
    }
}
