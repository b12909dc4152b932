//! Integers beyond 64 bits, which the JSON parser rounds.
//!
//! They do no harm in an unused field or in JSON that stays text, so a record is refused only if the
//! rounded number appears in its rendered text.

use anyhow::{Result, bail};
use serde_json::Value;

/// The digits of the shortest integer that overflows (a negative one).
const MIN_DIGITS: usize = 19;

/// The long integers of a record, each with what it would be rounded to.
#[derive(Default)]
pub struct LongIntegers(Vec<(f64, String)>);

impl LongIntegers {
    pub fn in_text(text: &[u8]) -> Self {
        if !has_long_run(text) {
            return Self::default();
        }
        let text = String::from_utf8_lossy(text);
        let mut long = Vec::new();
        let floats = floats(&text);
        for (value, digits) in numerals(&text).filter(|(_, digits)| is_integer(digits)) {
            if digits.len() >= MIN_DIGITS && !has(&floats, value) {
                long.push((value, digits.to_owned()));
            }
        }
        Self(long)
    }

    /// Finds them in a table's row, whose strings may hold JSON.
    pub fn in_fields(fields: &Value) -> Self {
        fn has_any(value: &Value) -> bool {
            match value {
                Value::String(text) => has_long_run(text.as_bytes()),
                Value::Array(items) => items.iter().any(has_any),
                Value::Object(fields) => fields.values().any(has_any),
                _ => false,
            }
        }
        if has_any(fields) { Self::in_text(fields.to_string().as_bytes()) } else { Self::default() }
    }

    /// Refuses a record in which one of them is rounded once it is `written`.
    pub fn check(&self, written: impl FnOnce() -> Result<String>) -> Result<()> {
        let floats = if self.0.is_empty() { Vec::new() } else { floats(&written()?) };
        if let Some((_, digits)) = self.0.iter().find(|(value, _)| has(&floats, *value)) {
            bail!("the number {digits:.60} is too long to keep its digits; put it in quotes");
        }
        Ok(())
    }
}

fn has_long_run(text: &[u8]) -> bool {
    // Any run of that many digits covers one of the sampled bytes.
    (0..text.len()).step_by(MIN_DIGITS).any(|at| {
        let is_digit = |byte: &&u8| byte.is_ascii_digit();
        let before = text[..at].iter().rev().take_while(is_digit).count();
        before + text[at..].iter().take_while(is_digit).count() >= MIN_DIGITS
    })
}

/// Each number's value and spelling, without its sign.
fn numerals(text: &str) -> impl Iterator<Item = (f64, &str)> {
    let words = text.split(|c: char| !c.is_ascii_digit() && !"eE+-.".contains(c));
    let numerals = words.map(|word| word.trim_matches(|c: char| !c.is_ascii_digit()));
    numerals.filter_map(|numeral| Some((numeral.parse().ok()?, numeral)))
}

fn is_integer(numeral: &str) -> bool {
    numeral.bytes().all(|byte| byte.is_ascii_digit())
}

/// The numbers that are not integers, sorted.
fn floats(text: &str) -> Vec<f64> {
    let floats = numerals(text).filter(|(_, numeral)| !is_integer(numeral));
    let mut floats = Vec::from_iter(floats.map(|(value, _)| value));
    floats.sort_by(f64::total_cmp);
    floats
}

fn has(floats: &[f64], value: f64) -> bool {
    floats.binary_search_by(|float| float.total_cmp(&value)).is_ok()
}
