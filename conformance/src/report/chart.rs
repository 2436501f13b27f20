//! Charts in inline SVG. Positions are percentages, so a chart fits any width and its text keeps its size.

use maud::{Markup, html};

use super::Report;
use super::tables::lateness;
use super::text::{count, grouped, millis, plain, quantile};
use crate::{BrokerFindings, Launcher};

/// More dots than this only hide each other.
const MOST_DOTS: usize = 100;

pub(super) fn all(report: &Report) -> Vec<Markup> {
    let times = |title, about, samples| times(report, title, about, samples);
    let charts = [
        throughput(report),
        times("Latency", "From publish to handler on an idle queue.", |it| it.latency_ms.clone()),
        times("Redelivery time", "From a worker's death to the next start.", |it| it.redelivery_ms.clone()),
        times("Delay accuracy", "How long after its due time a message ran.", lateness),
    ];
    charts.into_iter().flatten().collect()
}

fn throughput(report: &Report) -> Option<Markup> {
    let rates = |it: &BrokerFindings| -> Vec<_> {
        let rates = [("publish", it.publish_rate), ("drain", it.drain_rate)];
        rates.into_iter().filter_map(|(name, rate)| Some((name, rate?))).collect()
    };
    let mut rows: Vec<_> = report.examined().filter(|it| !rates(it).is_empty()).collect();
    // Beside a broker with no network and no disk, every other bar would be a sliver.
    let is_server = |it: &&BrokerFindings| it.launcher != Some(Launcher::InProcess);
    if rows.iter().any(is_server) {
        rows.retain(is_server);
    }
    let all: Vec<_> = rows.iter().flat_map(|it| rates(it)).map(|(_, rate)| rate).collect();
    let axis = Axis::linear(0.0, quantile(&all, 1.0)?);
    let rows = html! {
        @for broker in rows {
            @let rates = rates(broker);
            .series {
                b { (plain(&broker.label())) }
                span { @for (name, rate) in &rates { i.key.(name) {} (name) " " (grouped(*rate)) " " } }
            }
            (axis.strip(html! {
                @for (index, (name, rate)) in rates.iter().enumerate() {
                    rect class=(name) y=(3 + 9 * index) height="7" rx="2" width=(axis.at(*rate)) {}
                }
            }))
        }
    };
    let about = "Messages per second: confirmed, and through an empty handler.";
    Some(figure("Throughput", about, rows, axis.labels(grouped)))
}

/// A dot for each sample, and a bar at the median.
fn times(
    report: &Report,
    title: &str,
    about: &str,
    samples: fn(&BrokerFindings) -> Vec<f64>,
) -> Option<Markup> {
    let all: Vec<_> = report.examined().flat_map(samples).collect();
    let (least, most) = (quantile(&all, 0.0)?, quantile(&all, 1.0)?);
    let (axis, scale) = if least < 0.0 {
        (Axis::linear(least, most), "Below zero is early.")
    } else {
        (Axis::log(least, most), "Log scale.")
    };
    let rows = html! {
        @for broker in report.examined() {
            @let samples = samples(broker);
            @if let (Some(median), Some(most)) = (quantile(&samples, 0.5), quantile(&samples, 1.0)) {
                .series {
                    b { (plain(&broker.label())) }
                    span {
                        "median " (millis(median)) ", worst " (millis(most))
                        ", " (count(samples.len(), "sample"))
                    }
                }
                (axis.strip(html! {
                    @for &dot in samples.iter().take(MOST_DOTS) { circle cx=(axis.at(dot)) cy="11" r="4" {} }
                    line.median x1=(axis.at(median)) x2=(axis.at(median)) y1="2" y2="20" {}
                }))
            }
        }
    };
    Some(figure(title, &format!("{about} {scale}"), rows, axis.labels(millis)))
}

fn figure(title: &str, about: &str, rows: Markup, labels: Markup) -> Markup {
    html! { figure.card { figcaption { h3 { (title) } p.muted { (about) } } (rows) (labels) } }
}

/// At least two round values that span the data.
struct Axis {
    ticks: Vec<f64>,
    scale: fn(f64) -> f64,
}

impl Axis {
    /// It always includes zero.
    fn linear(least: f64, most: f64) -> Self {
        let (least, most) = (least.min(0.0), most.max(1.0));
        let rough = (most - least) / 4.0;
        let power = 10_f64.powf(rough.log10().floor());
        let step = [1.0, 2.0, 5.0].into_iter().find(|it| it * power >= rough).unwrap_or(10.0) * power;
        let steps = (least / step).floor() as i32..=(most / step).ceil() as i32;
        Self { ticks: steps.map(|index| f64::from(index) * step).collect(), scale: |value| value }
    }

    fn log(least: f64, most: f64) -> Self {
        let scale = |value: f64| value.max(0.01).log10();
        let first = scale(least).floor() as i32;
        let powers = first..=(scale(most).ceil() as i32).max(first + 1);
        Self { ticks: powers.map(|power| 10_f64.powi(power)).collect(), scale }
    }

    fn at(&self, value: f64) -> String {
        let [first, last] = [self.ticks[0], self.ticks[self.ticks.len() - 1]].map(self.scale);
        format!("{:.2}%", 100.0 * ((self.scale)(value) - first) / (last - first))
    }

    /// The figures stand beside each strip as text, so a screen reader may pass over it.
    fn strip(&self, marks: Markup) -> Markup {
        html! {
            svg width="100%" height="22" aria-hidden="true" {
                line.grid x1="0" x2="100%" y1="11" y2="11" {}
                @for &tick in &self.ticks {
                    line.grid x1=(self.at(tick)) x2=(self.at(tick)) y1="0" y2="22" {}
                }
                (marks)
            }
        }
    }

    fn labels(&self, label: fn(f64) -> String) -> Markup {
        let anchor = |index| match index {
            0 => "start",
            _ if index + 1 == self.ticks.len() => "end",
            _ => "middle",
        };
        // More than five would collide on a phone.
        let ticks = self.ticks.iter().enumerate().step_by(self.ticks.len().div_ceil(5));
        html! {
            svg width="100%" height="20" aria-hidden="true" {
                @for (index, &tick) in ticks {
                    text x=(self.at(tick)) y="16" text-anchor=(anchor(index)) { (label(tick)) }
                }
            }
        }
    }
}
