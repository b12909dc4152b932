//! A first look at the schema, which the library would follow to any depth and width.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use parquet::file::metadata::{FooterTail, ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, Length};

use super::UNREADABLE;
use crate::bounded::varint;
use crate::data::read::{MAX_COLUMNS, MAX_DEPTH};
use crate::panics::contain;

const MAX_NAME_BYTES: u64 = 256;
// The fields of Thrift's structs that matter here.
const SCHEMA: u64 = 2;
const NAME: u64 = 4;
const CHILDREN: u64 = 5;

pub fn read(file: &File) -> Result<ParquetMetaData> {
    let footer = || {
        let end = file.len().checked_sub(8)?;
        let length =
            FooterTail::try_from(&file.get_bytes(end, 8).ok()?[..]).ok()?.metadata_length();
        file.get_bytes(end.checked_sub(length as u64)?, length).ok()
    };
    let footer = footer().context(UNREADABLE)?;
    let mut rest = &footer[..];
    let count = start_schema(&mut rest).context(UNREADABLE)?;
    // For each group around the next element, the children that it has still to come.
    let mut open = Vec::new();
    for index in 0..count {
        let (name, children) = element(&mut rest).context(UNREADABLE)?;
        open.last_mut().into_iter().for_each(|left| *left -= 1);
        open.push(children);
        ensure!(
            open.len() <= MAX_DEPTH
                && index.max(children) <= MAX_COLUMNS as u64
                && name <= MAX_NAME_BYTES,
            "its schema is past the limit of {MAX_DEPTH} levels, {MAX_COLUMNS} fields or \
             {MAX_NAME_BYTES} bytes in a name"
        );
        while open.pop_if(|left| *left == 0).is_some() {}
    }
    contain(|| Ok(ParquetMetaDataReader::decode_metadata(&footer)?)).context(UNREADABLE)
}

/// Passes all that comes before the schema's elements, and gives their number.
fn start_schema(bytes: &mut &[u8]) -> Option<u64> {
    let mut id = 0;
    loop {
        let kind = field(bytes, &mut id)?;
        if id == SCHEMA {
            let short = u64::from(bytes.split_off_first()? >> 4);
            return if short == 15 { varint(bytes) } else { Some(short) };
        }
        value(bytes, kind, 0)?;
    }
}

/// The length of an element's name, and the number of its children.
fn element(bytes: &mut &[u8]) -> Option<(u64, u64)> {
    let mut id = 0;
    let mut name = 0;
    let mut children = 0;
    while let kind @ 1.. = field(bytes, &mut id)? {
        match (id, value(bytes, kind, 0)?) {
            (NAME, length) => name = length,
            (CHILDREN, twice) => children = twice / 2,
            _ => {}
        }
    }
    Some((name, children))
}

/// The type of a struct's next field in Thrift's compact form, or 0 at its end. Moves `id` on.
fn field(bytes: &mut &[u8], id: &mut u64) -> Option<u8> {
    let &head = bytes.split_off_first()?;
    match head >> 4 {
        0 if head != 0 => *id = varint(bytes)? / 2,
        step => *id += u64::from(step),
    }
    Some(head & 15)
}

/// Passes a value of a type that a schema has, and gives it if it is a number, or else its length.
fn value(bytes: &mut &[u8], kind: u8, depth: usize) -> Option<u64> {
    match kind {
        1 | 2 => Some(0),
        3 => bytes.split_off_first().map(|_| 0),
        4..=6 => varint(bytes),
        8 => varint(bytes).filter(|&length| bytes.split_off(..length as usize).is_some()),
        12 if depth < MAX_DEPTH => {
            while let kind @ 1.. = field(bytes, &mut 0)? {
                value(bytes, kind, depth + 1)?;
            }
            Some(0)
        }
        _ => None,
    }
}
