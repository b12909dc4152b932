//! The progress bar and the lines around it.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use super::format::{clock, figure, listed, trimmed};
use super::{LogEntry, StepReport};

/// Without a bar, the longest that a healthy run stays silent between steps.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Console {
    bar: Option<ProgressBar>,
    last_step_line: Option<Instant>,
}

impl Console {
    pub fn show_bar(&mut self, position: u64, total: u64) {
        if std::io::stderr().is_terminal()
            && std::env::var_os("TERM").is_some_and(|it| it != "dumb")
        {
            let template = "{wide_bar:.cyan/dim} {pos}/{len} {prefix}\n{wide_msg}";
            let style = ProgressStyle::with_template(template).expect("the template is valid");
            let bar = ProgressBar::new(total).with_style(style.progress_chars("━╸─"));
            self.bar = Some(bar.with_position(position));
        }
    }

    pub fn hide_bar(&mut self) {
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
        }
    }

    pub fn line(&self, text: &str) {
        let print = || println!("{text}");
        match &self.bar {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }

    /// Moves the bar, and returns a line for the step if it was logged or a line is overdue.
    pub fn step(
        &mut self,
        report: &StepReport,
        entry: Option<&LogEntry>,
        speed: &Throughput,
        total: u64,
    ) -> Option<String> {
        let loss = entry.and_then(|entry| entry.get("loss")).unwrap_or(report.loss);
        let figures = figures(report, loss, speed);
        let memory = report.memory_bytes.map(|bytes| format!("{}  ", bytesize::ByteSize(bytes)));
        let time = clock(speed.seconds_left(total.saturating_sub(report.step)));
        let outlook = format!("{}{time} left", memory.unwrap_or_default());
        if let Some(bar) = &self.bar {
            bar.set_position(report.step);
            bar.set_prefix(outlook.clone());
            bar.set_message(figures.clone());
        }
        let is_overdue = self.last_step_line.is_none_or(|at| at.elapsed() > LONGEST_SILENCE);
        if entry.is_none() && (self.bar.is_some() || !is_overdue) {
            return None;
        }
        self.last_step_line = Some(Instant::now());
        let logged = |&(name, value)| (name, entry.and_then(|it| it.get(name)).unwrap_or(value));
        let more = listed(&Vec::from_iter(report.metrics.iter().map(logged)));
        Some(format!("step {}/{total}  {figures}  {outlook}{more}", report.step))
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.hide_bar();
    }
}

fn figures(report: &StepReport, loss: f64, speed: &Throughput) -> String {
    let mut text = format!("loss {}  norm {}", figure(loss), figure(report.grad_norm));
    if let Some(clipped) = report.clipped_norm {
        text += &format!(" clipped to {}", trimmed(clipped));
    }
    text += &format!("  lr {:.1e}  {:.0} tok/s", report.learning_rate, speed.tokens_per_second());
    if let Some(share) = report.share_of_peak {
        text += &format!("  {:.0}% of peak", 100.0 * share);
    }
    text
}

/// Recent speed, as exponentially decaying sums.
#[derive(Default)]
pub(super) struct Throughput {
    steps: f64,
    tokens: f64,
    seconds: f64,
}

impl Throughput {
    pub fn add(&mut self, report: &StepReport) {
        const KEPT: f64 = 0.9;
        self.steps = KEPT * self.steps + 1.0;
        self.tokens = KEPT * self.tokens + report.tokens as f64;
        self.seconds = KEPT * self.seconds + report.seconds;
    }

    pub fn tokens_per_second(&self) -> f64 {
        self.tokens / self.seconds.max(f64::EPSILON)
    }

    pub fn seconds_left(&self, steps: u64) -> f64 {
        steps as f64 * self.seconds / self.steps.max(1.0)
    }
}
