//! `tracing` events on stderr, silent unless `RUST_LOG` or `log_level` asks for them.
//!
//! A span prints its time when it closes. Phases are `info`, and their details `debug`.

use std::io::{self, Write};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::{self, format::FmtSpan};
use tracing_subscriber::prelude::*;

pub fn follow_rust_log() {
    let Some(text) = std::env::var("RUST_LOG").ok().filter(|text| !text.is_empty()) else { return };
    match text.parse() {
        Ok(filter) => install(filter),
        Err(error) => eprintln!("note: RUST_LOG is ignored ({error}); try RUST_LOG=trainer=debug."),
    }
}

/// Does nothing where `RUST_LOG` is followed already.
pub fn follow_log_level(level: Option<Level>) {
    if let Some(level) = level {
        install(Targets::new().with_target(env!("CARGO_CRATE_NAME"), level));
    }
}

fn install(filter: Targets) {
    let lines = fmt::layer().with_span_events(FmtSpan::CLOSE).with_writer(|| SafeStderr);
    tracing_subscriber::registry().with(filter).with(lines).try_init().ok();
}

/// Each event comes in one write, so the filter never sees half of a token.
struct SafeStderr;

impl Write for SafeStderr {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        eprintln!("{}", String::from_utf8_lossy(event).trim_end());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
