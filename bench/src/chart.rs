//! The ratios as an SVG bar chart. It has no background, and colours that read on white and on black.

use crate::report::Row;

const LEFT: f64 = 210.0;
const BARS: f64 = 380.0;
const LINE: usize = 24;
const TOP: usize = 36;

pub fn svg(rows: &[Row]) -> String {
    let bars: Vec<_> = rows.iter().filter_map(|row| Some((row, row.ratio?, row.best_other_name?))).collect();
    let unit = BARS / bars.iter().fold(2.0, |most: f64, (_, ratio, _)| most.max(*ratio));
    let (bottom, even) = (TOP + LINE * bars.len(), LEFT + unit);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" width="760" role="img"
  font-family="system-ui, sans-serif" font-size="13" fill="#6e7781">
<title>onceq's ratio to the best other</title>
<style>@media (prefers-color-scheme: dark) {{ text {{ fill: #9198a1 }} }}</style>
<text x="{LEFT}" y="20" font-weight="600">onceq's ratio to the best other</text>
"##,
        height = bottom + LINE
    );
    for (at, (row, ratio, other)) in bars.into_iter().enumerate() {
        let (y, width) = (TOP + LINE * at, unit * ratio);
        let (middle, name, value) = (y + 13, LEFT - 8.0, even.max(LEFT + width) + 6.0);
        let colour = if ratio >= 1.0 { "#3b82d6" } else { "#d9772b" };
        let (workload, broker) = (row.workload, row.broker.name());
        svg += &format!(
            r#"<text x="{name}" y="{middle}" text-anchor="end">{workload}, {broker}</text>
<rect x="{LEFT}" y="{y}" width="{width:.1}" height="17" rx="2" fill="{colour}"/>
<text x="{value:.1}" y="{middle}">{ratio:.2} × {other}</text>
"#
        );
    }
    svg + &format!(
        r##"<path d="M{even:.1} {}V{bottom}" stroke="#808892" stroke-dasharray="3 3"/>
<text x="{even:.1}" y="{}" text-anchor="middle">1</text>
</svg>
"##,
        TOP - 4,
        bottom + 15
    )
}
