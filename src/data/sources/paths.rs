//! The data files that a path stands for: itself, those in a folder, or those that match a pattern.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::info::INFO_FILE;
use super::patterns::packed_format;
use super::{Role, saved, saved_files};
use crate::args::Plan;
use crate::bounded;
use crate::data::file::DataFile;
use crate::data::read::{Compression, Format};
use crate::objective::{ExampleKind, Task};

/// Any of these shows that a folder holds a run, a model, an adapter or a cache.
const SIGNS: [&str; 8] = [
    ".trainer-run.json",
    ".trainer-lock",
    "trainer_state.json",
    "adapter_config.json",
    "tokenizer_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "CACHEDIR.TAG",
];

/// Stems of the files that runs and models write, which may lie beside the data.
const NO_DATA: &str = "adapter_config added_tokens all_results config eval_results \
    generated_predictions generation_config merges predict_results special_tokens_map template \
    tokenizer tokenizer_config train_args train_results trainer_log trainer_state vocab \
    dpo_reference earlier_log trainer_steps";

/// A file of arguments, a model's or DeepSpeed's config or a saved dataset's state has one of these. No record has.
const SETTINGS: [&str; 7] = [
    "_data_files",
    "model_name_or_path",
    "train_file",
    "output_dir",
    "zero_optimization",
    "architectures",
    "weight_map",
];

const MAX_NOTED: usize = 10;

/// Device and inode: the same for all hard and symbolic links to a file.
pub type FileId = (u64, u64);

fn identity(path: &Path) -> Option<FileId> {
    fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

pub struct FoundFile {
    pub file: DataFile,
    pub identity: FileId,
    /// The folder that was searched; `None` if the file itself was named.
    root: Option<PathBuf>,
}

impl FoundFile {
    /// Whether this was reached by a narrower path than `other`.
    pub fn is_inside(&self, other: &Self) -> bool {
        other.root.as_ref().is_some_and(|outer| {
            self.root.as_ref().is_none_or(|inner| inner != outer && inner.starts_with(outer))
        })
    }
}

#[derive(Default)]
pub struct Listing {
    pub files: Vec<FoundFile>,
    /// Paths that look like data but were left out, each with the reason.
    pub left_out: Vec<(PathBuf, String)>,
}

impl Listing {
    pub fn note_left_out(&mut self) {
        for (path, reason) in self.left_out.drain(..).take(MAX_NOTED) {
            eprintln!("note: {} is left out, as {reason}.", path.display());
        }
    }

    pub fn into_files(mut self) -> Vec<DataFile> {
        self.note_left_out();
        self.files.into_iter().map(|found| found.file).collect()
    }
}

pub fn is_pattern(path: &Path) -> bool {
    !path.exists() && !is_plain(path)
}

fn is_plain(path: &Path) -> bool {
    !path.to_string_lossy().contains(['*', '?', '['])
}

pub struct Search {
    pub task: &'static Task,
    pub role: Role,
    output_dir: Option<FileId>,
}

struct Walk<'a> {
    root: PathBuf,
    /// Links may lead in a circle, or to one file twice.
    seen: HashSet<FileId>,
    listing: &'a mut Listing,
}

impl Walk<'_> {
    fn add(&mut self, file: DataFile) -> Result<()> {
        let unopened = || format!("{}: cannot open the data", file.path.display());
        // Opening a named pipe would block.
        ensure!(file.path.is_file(), unopened());
        let identity = identity(&file.path).with_context(unopened)?;
        if self.seen.insert(identity) {
            self.listing.files.push(FoundFile { file, identity, root: Some(self.root.clone()) });
        }
        Ok(())
    }
}

impl Search {
    pub fn new(plan: &Plan, role: Role) -> Self {
        Self { task: plan.task, role, output_dir: identity(&plan.saving.output_dir) }
    }

    pub fn list(&self, paths: &[PathBuf]) -> Result<Listing> {
        let mut listing = Listing::default();
        paths.iter().try_for_each(|path| self.add(path, &mut listing))?;
        Ok(listing)
    }

    fn add(&self, path: &Path, listing: &mut Listing) -> Result<()> {
        let shown = path.display();
        let before = listing.files.len();
        let unopened = || {
            format!(
                "{shown}: cannot open the data (a relative path starts at the working directory)"
            )
        };
        let is_pattern = is_pattern(path);
        if !is_pattern && !fs::metadata(path).with_context(unopened)?.is_dir() {
            ensure!(
                path.is_file(),
                "{shown}: data is read more than once, so save it to a file first"
            );
            let format = Format::of_named(path);
            let format = format.with_context(|| {
                format!("{shown}: unpack, export or rename the file to {}", Format::EXTENSIONS)
            })?;
            let file = DataFile::new(path.to_owned(), format);
            let identity = identity(path).with_context(unopened)?;
            listing.files.push(FoundFile { file, identity, root: None });
            return Ok(());
        }
        let base = path.ancestors().find(|part| !is_pattern || is_plain(part)).unwrap_or(path);
        let root = Path::new(".").join(base).canonicalize().with_context(unopened)?;
        let mut walk = Walk { root, seen: HashSet::new(), listing };
        if is_pattern {
            let options =
                glob::MatchOptions { require_literal_leading_dot: true, ..Default::default() };
            for found in glob::glob_with(&path.to_string_lossy(), options).with_context(unopened)? {
                let found = found?;
                let mut between = found.ancestors().skip(1).take_while(|folder| *folder != base);
                if !between.any(|folder| self.is_no_data(folder)) {
                    self.visit(found, &mut walk)?;
                }
            }
        } else {
            self.enter(path, &mut walk)?;
        }
        ensure!(
            listing.files.len() > before,
            "{shown}: the {} no {} file (.txt counts only when `task_type` is pretrain)",
            if is_pattern { "pattern matches" } else { "folder holds" },
            Format::EXTENSIONS
        );
        Ok(())
    }

    fn enter(&self, folder: &Path, walk: &mut Walk) -> Result<()> {
        let unlisted = || format!("{}: cannot list the folder", folder.display());
        if !walk.seen.insert(identity(folder).with_context(unlisted)?) {
            return Ok(());
        }
        if let Some(shards) = saved_files(folder, self.role)? {
            return shards.into_iter().try_for_each(|file| walk.add(file));
        }
        let entries = fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
        let mut names: Vec<_> =
            entries.with_context(unlisted)?.iter().map(fs::DirEntry::file_name).collect();
        names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
        names.sort();
        names.iter().try_for_each(|name| self.visit(folder.join(name), walk))
    }

    fn visit(&self, path: PathBuf, walk: &mut Walk) -> Result<()> {
        if path.is_dir() && self.is_no_data(&path) {
            walk.listing.left_out.push((path, "it holds a run, a model or a cache".into()));
            return Ok(());
        } else if path.is_dir() {
            return self.enter(&path, walk);
        }
        // Beside conversations, a text file is a README or a licence.
        let counts = |format: &Format| {
            *format != Format::Text || self.task.examples == ExampleKind::Document
        };
        let is_packed = packed_format(&path.to_string_lossy()).is_some_and(|it| counts(&it));
        if is_packed && !path.with_extension("").is_file() {
            walk.listing.left_out.push((path, "only .gz and .zst are unpacked".into()));
            return Ok(());
        }
        let Some(format) = Format::of(&path).filter(counts) else { return Ok(()) };
        let is_index = path.ends_with(INFO_FILE) || path.ends_with(saved::DICTIONARY);
        if is_index || self.is_result(&path) || holds_settings(&path) {
            return Ok(());
        }
        if Compression::of(&path).is_some() && path.with_extension("").is_file() {
            walk.listing.left_out.push((path, "it lies there unpacked too".into()));
            return Ok(());
        }
        walk.add(DataFile::new(path, format))
    }

    fn is_no_data(&self, folder: &Path) -> bool {
        let name = folder.file_name().unwrap_or_default().as_encoded_bytes();
        self.output_dir.is_some() && identity(folder) == self.output_dir
            || name.starts_with(b"models--")
            || SIGNS.iter().any(|sign| folder.join(sign).exists())
    }

    /// Whether a file belongs to a run or a model that shares its folder with the data.
    fn is_result(&self, path: &Path) -> bool {
        let stem = path.file_prefix().unwrap_or_default();
        NO_DATA.split(' ').any(|name| stem == name)
            && path.parent().is_some_and(|folder| self.is_no_data(&Path::new(".").join(folder)))
    }
}

fn holds_settings(path: &Path) -> bool {
    let is_json = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"));
    let bytes = is_json.then(|| bounded::read(path, 1 << 20).ok()).flatten();
    let object =
        bytes.and_then(|it| serde_json_lenient::from_slice::<Map<String, Value>>(&it).ok());
    object.is_some_and(|object| SETTINGS.iter().any(|key| object.contains_key(*key)))
}
