//! A value in a record, with its path for error messages.

use std::borrow::Cow;
use std::fmt;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use crate::text::{compact_json, python_json};

/// Doubles hold every whole number below this exactly.
const LARGEST_EXACT: f64 = (1u64 << 53) as f64;

/// Whether `name` is one of `words`, in any case.
pub fn is_among(name: &str, words: &str) -> bool {
    words.split_whitespace().any(|word| word.eq_ignore_ascii_case(name.trim()))
}

#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub value: &'a Value,
    /// The parent, and the step from it; `None` for the record itself.
    path: Option<(&'a Field<'a>, PathItem<'a>)>,
}

#[derive(Clone, Copy)]
enum PathItem<'a> {
    Name(&'a str),
    Index(usize),
}

impl fmt::Display for Field<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.path {
            None => Ok(()),
            Some((parent, PathItem::Index(index))) => write!(f, "{parent}[{index}]"),
            Some((parent, PathItem::Name(name))) if parent.path.is_none() => f.write_str(name),
            Some((parent, PathItem::Name(name))) => write!(f, "{parent}.{name}"),
        }
    }
}

impl<'a> Field<'a> {
    pub fn record(value: &'a Value) -> Self {
        Self { value, path: None }
    }

    /// The same field with another value, such as its text parsed as JSON.
    pub fn holding(self, value: &'a Value) -> Self {
        Self { value, ..self }
    }

    pub fn error(&self, problem: impl fmt::Display) -> anyhow::Error {
        match self.path {
            Some(_) => anyhow!("field \"{self}\": {problem}"),
            None => anyhow!("{problem}"),
        }
    }

    pub fn expected(&self, wanted: impl fmt::Display) -> anyhow::Error {
        let found = match self.value {
            Value::Array(_) => "a list".to_owned(),
            Value::Object(_) => "an object".to_owned(),
            Value::String(text) => {
                format!("the text {:?}", String::from_iter(text.chars().take(30)))
            }
            other => other.to_string(),
        };
        self.error(format_args!("expected {wanted} but found {found}"))
    }

    /// Null, or text of nothing but spaces, as an empty cell is.
    pub fn is_blank(&self) -> bool {
        self.value.is_null() || self.value.as_str().is_some_and(|text| text.trim().is_empty())
    }

    /// Blank, or a list or an object with nothing in it.
    pub fn is_empty(&self) -> bool {
        match self.value {
            Value::Array(items) => items.is_empty(),
            Value::Object(fields) => fields.is_empty(),
            _ => self.is_blank(),
        }
    }

    pub fn fields(&self) -> impl Iterator<Item = (&'a String, &'a Value)> + use<'a> {
        let fields = self.value.as_object().into_iter().flatten();
        fields.filter(|(_, value)| !Field::record(value).is_empty())
    }

    fn named(&self, name: &str) -> Option<Field<'_>> {
        let fields = self.value.as_object()?;
        let other_case = || fields.iter().find(|(key, _)| key.trim().eq_ignore_ascii_case(name));
        let (key, value) = fields.get_key_value(name).or_else(other_case)?;
        Some(Field { value, path: Some((self, PathItem::Name(key))) })
    }

    /// The first of `names`, in any case, that is there and not blank.
    pub fn filled(&self, names: &[impl AsRef<str>]) -> Option<Field<'_>> {
        names.iter().filter_map(|name| self.named(name.as_ref())).find(|field| !field.is_blank())
    }

    /// The first of `names` that exists. A later name wins over a null, because tables give every
    /// record every column.
    pub fn present(&self, names: &[impl AsRef<str>]) -> Option<Field<'_>> {
        let found = names.iter().filter_map(|name| self.named(name.as_ref()));
        found.min_by_key(|field| field.value.is_null())
    }

    pub fn required(&self, names: &[impl AsRef<str>]) -> Result<Field<'_>> {
        if !self.value.is_object() {
            return Err(self.expected("an object"));
        }
        self.present(names).ok_or_else(|| self.missing(names))
    }

    pub fn missing(&self, names: &[impl AsRef<str>]) -> anyhow::Error {
        let names: Vec<_> = names.iter().map(|name| format!("{:?}", name.as_ref())).collect();
        self.error(format_args!("the field {} is missing; {}", names.join(" or "), self.listing()))
    }

    pub fn listing(&self) -> String {
        let keys = self.value.as_object().into_iter().flat_map(|fields| fields.keys());
        let shown = keys.take(12).map(|key| String::from_iter(key.chars().take(60)));
        format!("the fields are {:?}", Vec::from_iter(shown))
    }

    /// The value as text. Null is empty, and numbers and booleans are spelled out.
    pub fn text(&self) -> Result<String> {
        match self.value {
            Value::String(text) => Ok(text.clone()),
            Value::Null => Ok(String::new()),
            Value::Number(number)
                if number.is_f64() && number.as_f64().map(f64::abs) >= Some(LARGEST_EXACT) =>
            {
                Err(self.error("the number is too long to keep its digits; put it in quotes"))
            }
            Value::Number(_) | Value::Bool(_) => Ok(self.value.to_string()),
            Value::Array(_) | Value::Object(_) => Err(self.expected("text")),
        }
    }

    pub fn text_or_json(&self) -> Result<String> {
        if self.is_nested() { Ok(compact_json(self.value)) } else { self.text() }
    }

    /// `text`, or a list or an object as `json.dumps` writes it, which is what models have seen.
    pub fn text_or_python_json(&self) -> Result<String> {
        if self.is_nested() { Ok(python_json(self.value)) } else { self.text() }
    }

    /// A list of texts may be pieces of one text, several answers, or JSON to be written.
    pub fn refuse_texts(&self) -> Result<()> {
        match self.value.as_array() {
            Some(items) if !items.is_empty() && items.iter().all(Value::is_string) => Err(self
                .error(
                    "expected text but found a list of texts; keep one, join them, or write the \
                     list's JSON as one text if that is what is meant",
                )),
            _ => Ok(()),
        }
    }

    fn is_nested(&self) -> bool {
        self.value.is_array() || self.value.is_object()
    }

    /// A boolean, given as itself, as 0 or 1, or as text in a table's cell.
    pub fn boolean(&self) -> Option<bool> {
        match self.text().ok()?.trim().to_lowercase().as_str() {
            "true" | "1" | "1.0" => Some(true),
            "false" | "0" | "0.0" => Some(false),
            _ => None,
        }
    }

    /// The value, parsed first if it is JSON kept in a string.
    pub fn structure(&self) -> Result<Cow<'a, Value>> {
        let Value::String(text) = self.value else { return Ok(Cow::Borrowed(self.value)) };
        serde_json::from_str(text).map(Cow::Owned).with_context(|| self.expected("JSON"))
    }

    /// The list or object that a text spells, as a CSV cell does, or else the value itself.
    pub fn nested(&self) -> Cow<'a, Value> {
        let text = self.value.as_str().filter(|text| text.trim_start().starts_with(['[', '{']));
        let parsed = text.and_then(|text| serde_json::from_str(text).ok());
        parsed.map_or(Cow::Borrowed(self.value), Cow::Owned)
    }

    /// Converts each item of a list, which may be JSON in a string, as in a CSV cell.
    pub fn items<T>(&self, mut convert: impl FnMut(Field) -> Result<T>) -> Result<Vec<T>> {
        if self.is_blank() {
            return Ok(Vec::new());
        }
        let list = self.structure().ok();
        let items = list.as_deref().and_then(Value::as_array);
        let items = items.ok_or_else(|| self.expected("a JSON list"))?.iter().enumerate();
        let item = |(index, value)| Field { value, path: Some((self, PathItem::Index(index))) };
        items.map(item).map(&mut convert).collect()
    }

    /// Data frames turn whole numbers into floats, so those count too.
    pub fn whole_number(&self) -> Result<i64> {
        let whole = || self.value.as_f64().filter(|number| number.fract() == 0.0);
        let number = self.value.as_i64().or_else(|| Some(whole()? as i64));
        number.ok_or_else(|| self.expected("a whole number"))
    }
}
