//! JSON into a template, and out of it as Python writes it.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};
use serde_json::Value as Json;

use super::marks::ESCAPES;

/// Deeper than any record, and shallow enough for the stack.
const MAX_DEPTH: usize = 256;
/// The rate at which the engine charges for its own `tojson`.
const BYTES_PER_FUEL: u64 = 4;

/// A JSON value for a template, with its keys passed through `key` and its strings through `string`.
pub fn from_json(
    json: &Json,
    key: &impl Fn(&str) -> Value,
    string: &impl Fn(&str) -> Value,
) -> Value {
    match json {
        Json::Null => ().into(),
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => match number.as_f64().and_then(Exponential::new) {
            Some(float) if number.is_f64() => Value::from_object(float),
            _ => number.as_i128().map_or_else(|| number.as_f64().into(), Value::from),
        },
        Json::String(text) => string(text),
        Json::Array(items) => items.iter().map(|item| from_json(item, key, string)).collect(),
        Json::Object(fields) => Value::from_pairs(
            fields.iter().map(|(name, item)| (key(name), from_json(item, key, string))),
        ),
    }
}

/// A float that Python writes with an exponent. The engine would print all of its zeros.
#[derive(Debug)]
struct Exponential(String);

impl Exponential {
    fn new(float: f64) -> Option<Self> {
        let text = format!("{float:e}");
        let (digits, exponent) = text.split_once('e')?;
        let exponent = exponent.parse::<i32>().ok().filter(|it| !(-4..16).contains(it))?;
        Some(Self(format!("{digits}e{exponent:+03}")))
    }
}

impl Object for Exponential {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub fn is_number(value: &Value) -> bool {
    value.kind() == ValueKind::Number || value.downcast_object_ref::<Exponential>().is_some()
}

/// The options of Python's `json.dumps`.
#[derive(Default)]
struct Dumps {
    /// The output limit. A list that is repeatedly nested in itself takes no memory but prints huge.
    max_bytes: usize,
    indent: Option<usize>,
    separators: Option<(String, String)>,
    sort_keys: bool,
    ensure_ascii: bool,
}

/// `value` as Python writes JSON, on one line.
pub fn python_json(value: &Json) -> String {
    one_line(value, None)
}

/// The same without spaces.
pub fn compact_json(value: &Json) -> String {
    one_line(value, Some((",".into(), ":".into())))
}

fn one_line(value: &Json, separators: Option<(String, String)>) -> String {
    let text = |text: &str| Value::from(text);
    let dumps = Dumps { max_bytes: usize::MAX, separators, ..Dumps::default() };
    dumps.text(&from_json(value, &text, &text)).unwrap_or_else(|| value.to_string())
}

pub fn tojson(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let fuel = state.fuel_levels().map_or(0, |(_, remaining)| remaining);
    let separators: Option<Vec<String>> = options.get("separators")?;
    let dumps = Dumps {
        max_bytes: (fuel * BYTES_PER_FUEL) as usize,
        indent: options.get("indent")?,
        separators: separators.and_then(|pair| Some(<[_; 2]>::try_from(pair).ok()?.into())),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
    };
    let text = dumps.text(value).ok_or(ErrorKind::OutOfFuel)?;
    state.consume_fuel(text.len() as u64 / BYTES_PER_FUEL)?;
    Ok(text)
}

impl Dumps {
    /// `None` if the output is too long or too deep.
    fn text(&self, value: &Value) -> Option<String> {
        let mut out = String::new();
        self.write(value, 0, &mut out)?;
        Some(out)
    }

    fn write(&self, value: &Value, depth: usize, out: &mut String) -> Option<()> {
        match value.kind() {
            ValueKind::Undefined | ValueKind::None => out.push_str("null"),
            ValueKind::Bool => out.push_str(if value.is_true() { "true" } else { "false" }),
            _ if is_number(value) => out.push_str(&value.to_string()),
            ValueKind::Map | ValueKind::Seq | ValueKind::Iterable => {
                self.write_items(value, depth, out)?;
            }
            _ => self.write_string(&value.to_string(), out),
        }
        (out.len() <= self.max_bytes).then_some(())
    }

    fn write_items(&self, value: &Value, depth: usize, out: &mut String) -> Option<()> {
        let width = self.indent.unwrap_or(0).saturating_mul(depth + 1);
        if depth > MAX_DEPTH || width > self.max_bytes.saturating_sub(out.len()) {
            return None;
        }
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Box<dyn Iterator<Item = Value>> = Box::new(value.try_iter().ok()?);
        if is_map && self.sort_keys {
            let mut keys = Vec::from_iter(items);
            keys.sort();
            items = Box::new(keys.into_iter());
        }
        let (comma, colon) = match (&self.separators, self.indent) {
            (Some((comma, colon)), _) => (comma.as_str(), colon.as_str()),
            (None, Some(_)) => (",", ": "),
            (None, None) => (", ", ": "),
        };
        let new_line = |depth: usize, out: &mut String| {
            out.extend(self.indent.map(|indent| format!("\n{}", " ".repeat(indent * depth))));
        };
        out.push(if is_map { '{' } else { '[' });
        let mut is_empty = true;
        for item in items {
            out.push_str(if is_empty { "" } else { comma });
            is_empty = false;
            new_line(depth + 1, out);
            if is_map {
                self.write_string(&item.to_string(), out);
                out.push_str(colon);
                self.write(&value.get_item(&item).unwrap_or_default(), depth + 1, out)?;
            } else {
                self.write(&item, depth + 1, out)?;
            }
        }
        if !is_empty {
            new_line(depth, out);
        }
        out.push(if is_map { '}' } else { ']' });
        Some(())
    }

    fn write_string(&self, text: &str, out: &mut String) {
        for character in Json::from(text).to_string().chars() {
            if self.ensure_ascii && !character.is_ascii() && !ESCAPES.contains(&character) {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    out.push_str(&format!("\\u{unit:04x}"));
                }
            } else {
                out.push(character);
            }
        }
    }
}
