//! Line plots as inline SVG. The lines stretch with the page while the labels keep their size.

use super::format::trimmed;

/// With two points kept from each, this bounds a line's size however long the run is.
const BUCKETS: usize = 300;

pub(super) struct Series {
    pub class: &'static str,
    pub label: &'static str,
    /// Steps and values, in the order in which they were logged.
    pub points: Vec<(u64, f64)>,
}

/// Maps values to percentages of the height, from the top.
struct Axis {
    low: f64,
    high: f64,
    logarithmic: bool,
    ticks: Vec<f64>,
}

impl Axis {
    fn spanning(values: &[f64]) -> Self {
        let low = values.iter().copied().fold(f64::INFINITY, f64::min);
        let high = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        // One spike would flatten all else. Rates start near zero on purpose, and stay linear.
        let logarithmic = low > 0.0 && high > 200.0 * low && high > 10.0;
        let (low, high) = if logarithmic { (low.log10(), high.log10()) } else { (low, high) };
        let least = if high == 0.0 { 1.0 } else { 0.02 * high.abs() };
        let rough = (high - low).max(least) / 4.0;
        let stride = if logarithmic { rough.ceil() } else { round_up(rough) };
        let first = (low / stride).floor();
        let count = ((high / stride).ceil() - first).clamp(1.0, 8.0);
        let ticks = (0..=count as u32).map(|i| (first + f64::from(i)) * stride);
        let ticks = ticks.map(|tick| if logarithmic { 10f64.powf(tick) } else { tick }).collect();
        Self { low: first * stride, high: (first + count) * stride, logarithmic, ticks }
    }

    fn position(&self, value: f64) -> f64 {
        let value = if self.logarithmic { value.log10() } else { value };
        100.0 * (self.high - value) / (self.high - self.low)
    }
}

/// The smallest of 1, 2 or 5 times a power of ten that is at least `x`.
fn round_up(x: f64) -> f64 {
    let unit = 10f64.powf(x.log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|n| n * unit).find(|&round| round >= x).unwrap_or(10.0 * unit)
}

/// Keeps the lowest and the highest point of each bucket, so that no spike is lost.
fn thin(points: &[(u64, f64)]) -> Vec<(u64, f64)> {
    let mut kept = Vec::new();
    for bucket in points.chunks(points.len().div_ceil(BUCKETS).max(1)) {
        let by_value = |a: &usize, b: &usize| bucket[*a].1.total_cmp(&bucket[*b].1);
        let low = (0..bucket.len()).min_by(by_value).unwrap_or(0);
        let high = (0..bucket.len()).max_by(by_value).unwrap_or(0);
        kept.extend([bucket[low.min(high)], bucket[low.max(high)]]);
    }
    kept.dedup();
    kept
}

/// A figure with a dashed line at each of `events`, or nothing when there are no points.
pub(super) fn figure(title: &str, series: &[Series], events: &[u64], last_step: u64) -> String {
    let series: Vec<_> = series.iter().filter(|series| !series.points.is_empty()).collect();
    if series.is_empty() {
        return String::new();
    }
    let x = |step: u64| 100.0 * step as f64 / last_step.max(1) as f64;
    let all = || series.iter().flat_map(|series| &series.points);
    let finite: Vec<_> = all().map(|point| point.1).filter(|value| value.is_finite()).collect();
    let axis = Axis::spanning(if finite.is_empty() { &[0.0] } else { &finite });

    let mut svg = String::new();
    for &tick in &axis.ticks {
        let y = axis.position(tick);
        svg += &format!(
            r#"<line class="grid" x2="100%" y1="{y:.2}%" y2="{y:.2}%"/><text class="y" x="-6" y="{y:.2}%">{}</text>"#,
            trimmed(tick)
        );
    }
    for step in (0..=last_step).step_by(round_up((last_step as f64 / 5.0).max(1.0)) as usize) {
        svg += &format!(r#"<text class="x" x="{:.2}%" y="100%" dy="17">{step}</text>"#, x(step));
    }
    let broken: Vec<_> = all().filter(|point| !point.1.is_finite()).map(|point| point.0).collect();
    let mut legend = String::new();
    for (class, label, steps) in [("event", "event", events), ("broken", "not finite", &broken)] {
        let places: std::collections::BTreeSet<_> =
            steps.iter().map(|&step| (3.0 * x(step)).round() as u32).collect();
        for at in places.iter().map(|&third| f64::from(third) / 3.0) {
            svg += &format!(r#"<line class="{class}" x1="{at:.2}%" x2="{at:.2}%" y2="100%"/>"#);
        }
        if !places.is_empty() {
            legend += &format!(r#" <span class="{class}">{label}</span>"#);
        }
    }
    svg += r#"<svg viewBox="0 0 100 100" preserveAspectRatio="none">"#;
    for Series { class, label, points } in &series {
        let finite: Vec<_> = points.iter().copied().filter(|point| point.1.is_finite()).collect();
        let mut line = String::new();
        let mut dots = String::new();
        let mut previous = u64::MAX;
        for (step, value) in thin(&finite) {
            let point = format!("{:.2} {:.2}", x(step), axis.position(value));
            // Steps go backwards where one rolled-back stretch ends and another begins.
            line += &format!("{}{point}", if step > previous { 'L' } else { 'M' });
            if finite.len() <= 30 {
                dots += &format!("M{point}h0");
            }
            previous = step;
        }
        svg += &format!(
            r#"<path class="{class}" d="{line}"/><path class="{class} dots" d="{dots}"/>"#
        );
        if series.len() > 1 {
            legend += &format!(r#" <span class="{class}">{label}</span>"#);
        }
    }
    format!(
        r#"<figure><figcaption><b>{title}</b>{legend}</figcaption><svg role="img" aria-label="{title} by step">{svg}</svg></svg></figure>"#
    )
}
