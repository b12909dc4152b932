//! A data file, and a place in it.

use std::fmt;
use std::path::{Path, PathBuf};

use super::read::Format;

#[derive(Clone, Debug)]
pub struct DataFile {
    pub path: PathBuf,
    pub format: Format,
}

impl DataFile {
    pub fn at(&self, line: u64) -> Location<'_> {
        Location { file: &self.path, line, unit: self.format.unit() }
    }
}

/// Where a record starts. A pre-training block has the origin of its first token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location<'a> {
    pub file: &'a Path,
    /// From 1; in a Parquet file, the row.
    pub line: u64,
    unit: &'static str,
}

impl fmt::Display for Location<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} {}", self.file.display(), self.unit, self.line)
    }
}
