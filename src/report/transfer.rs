//! A progress bar for long work other than training steps.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::terminal::safe;

const BETWEEN_LINES: Duration = Duration::from_secs(10);
/// Shorter work shows nothing, so that no bar flickers under the run's own.
const BEFORE_BAR: Duration = Duration::from_millis(500);

/// A bar on standard error, which goes when this is dropped; with no terminal, a line now and then.
pub struct Transfer {
    bar: ProgressBar,
    last_line: Mutex<Instant>,
    began: Instant,
}

impl Default for Transfer {
    fn default() -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}% {eta} left");
        let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
        let began = Instant::now();
        Self { bar: bar.with_finish(ProgressFinish::AndClear), last_line: began.into(), began }
    }
}

impl Transfer {
    pub fn show(&self, label: &str, done: u64, total: u64) {
        if self.began.elapsed() < BEFORE_BAR {
            return;
        }
        if !self.bar.is_hidden() {
            let label = safe(label);
            if self.bar.length() != Some(total) || self.bar.message() != label {
                self.bar.reset();
                self.bar.set_length(total);
                self.bar.set_message(label);
            }
            self.bar.set_position(done);
        } else if let Ok(mut last_line) = self.last_line.try_lock()
            && last_line.elapsed() >= BETWEEN_LINES
        {
            *last_line = Instant::now();
            eprintln!("{label}: {}%", 100 * done / total.max(1));
        }
    }
}
