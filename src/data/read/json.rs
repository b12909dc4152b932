//! Cuts JSON Lines and JSON arrays into records without holding the file in memory.

use std::io::BufRead;

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::Value;

use super::{
    MAX_DEPTH, MAX_RECORD_BYTES, MAX_VALUES, Raw, RawBody, RawRecords, TOO_LARGE, TOO_MANY, stream,
};

pub fn records(text: impl BufRead + Send + 'static) -> RawRecords {
    let mut splitter = RecordSplitter { text, line: 1, open_array: None };
    stream(move || splitter.next_record())
}

/// Parses the record that starts on `line`.
pub fn parse(text: &[u8], line: u64) -> Result<Value> {
    serde_json::from_slice(text).map_err(|error| syntax_error(&error, line))
}

fn syntax_error(error: &serde_json::Error, first_line: u64) -> anyhow::Error {
    let message = error.to_string();
    let cause = message.split(" at line ").next().unwrap_or_default();
    if error.is_eof() {
        return anyhow!("the record is not valid JSON: it is never closed; is the file cut short?");
    }
    if cause.starts_with("control character") {
        return anyhow!(
            "the record is not valid JSON: a string holds a line break or another control \
             character; close the string, or write \\n for a break and \\t for a tab"
        );
    }
    let line = first_line + error.line() as u64 - 1;
    anyhow!("the record is not valid JSON: {cause} at line {line}, column {}", error.column())
}

struct RecordSplitter<R> {
    text: R,
    line: u64,
    /// The line of the `[` that holds the records.
    open_array: Option<u64>,
}

impl<R: BufRead> RecordSplitter<R> {
    fn next_record(&mut self) -> Result<Option<Raw>> {
        while let Some(&byte) = self.text.fill_buf()?.first() {
            match byte {
                b'{' => return self.object().map(Some),
                b'\n' => self.line += 1,
                b' ' | b'\t' | b',' => {}
                b'[' if self.open_array.is_none() => self.open_array = Some(self.line),
                b']' if self.open_array.is_some() => self.open_array = None,
                _ => self.skip_byte_order_mark()?,
            }
            self.text.consume(1);
        }
        match self.open_array {
            Some(line) => bail!("line {line}: this [ is never closed; is the file cut short?"),
            None => Ok(None),
        }
    }

    /// Files joined with `cat` keep their marks. Anything else between records is an error.
    fn skip_byte_order_mark(&mut self) -> Result<()> {
        let ahead = self.text.fill_buf()?;
        if ahead.starts_with("\u{feff}".as_bytes()) {
            self.text.consume(2);
            return Ok(());
        }
        let found = String::from_utf8_lossy(&ahead[..ahead.len().min(24)]);
        bail!(
            "line {}: expected a record in braces but found {:?}; the file must hold JSON objects \
             only, one a line or in one array, with no comments or code fences",
            self.line,
            found.lines().next().unwrap_or_default()
        )
    }

    fn object(&mut self) -> Result<Raw> {
        let line = self.line;
        let mut record = Vec::new();
        let mut nesting = Nesting::default();
        loop {
            let chunk = self.text.fill_buf()?;
            let end = chunk.iter().position(|&byte| nesting.ends_at(byte));
            let taken = end.map_or(chunk.len(), |end| end + 1);
            record.extend_from_slice(&chunk[..taken]);
            self.text.consume(taken);
            let too_large = record.len() > MAX_RECORD_BYTES;
            if end.is_some() && nesting.depth == 0 && !too_large {
                ensure!(nesting.values <= MAX_VALUES, "line {line}: {TOO_MANY}");
                self.line += nesting.lines;
                return Ok(Raw { line, bytes: record.len(), body: RawBody::Json(record) });
            }
            if end.is_none() && taken > 0 && !too_large {
                continue;
            }
            // A missing brace makes a record swallow those after it, and is then the real cause.
            let error = serde_json::from_slice::<serde::de::IgnoredAny>(&record).err();
            if let Some(error) = error.filter(|error| !error.is_eof() || taken == 0) {
                bail!("line {line}: {}", syntax_error(&error, line));
            }
            ensure!(!too_large, "line {line}: {TOO_LARGE}");
            bail!("line {line}: the record is nested deeper than the limit of {MAX_DEPTH} levels");
        }
    }
}

#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
    lines: u64,
    /// One for each comma and each opening bracket.
    values: usize,
}

impl Nesting {
    /// Whether `byte` closes the record, or shows that reading on is pointless.
    fn ends_at(&mut self, byte: u8) -> bool {
        if self.in_string {
            self.in_string = self.escaped || byte != b'"';
            self.escaped = !self.escaped && byte == b'\\';
            return byte == b'\n';
        }
        match byte {
            b'"' => self.in_string = true,
            b',' => self.values += 1,
            b'{' | b'[' => (self.depth, self.values) = (self.depth + 1, self.values + 1),
            b'}' | b']' => self.depth -= 1,
            b'\n' => self.lines += 1,
            _ => {}
        }
        self.depth == 0 || self.depth > MAX_DEPTH
    }
}
