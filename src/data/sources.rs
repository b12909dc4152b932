//! From the plan's files, folders and dataset names to the files to read.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::file::DataFile;
use super::read::Format;
use super::shape::Layout;
use crate::args::{Data, Objective, Sources, nearest};
use crate::text::Role;

const INFO_FILE: &str = "dataset_info.json";

/// Files that share a layout, and one `max_samples`.
pub struct Source {
    pub files: Vec<DataFile>,
    pub layout: Layout,
}

pub fn resolve(sources: &Sources, data: &Data, objective: Objective) -> Result<Vec<Source>> {
    let mut resolved = Vec::new();
    if !sources.files.is_empty() {
        let files = sources.files.iter().map(|path| expand(path, objective));
        let files = files.collect::<Result<Vec<_>>>()?.concat();
        resolved.push(Source { files, layout: Layout::with_columns(&data.columns, objective) });
    }
    if !sources.datasets.is_empty() {
        let path = data.dataset_dir.join(INFO_FILE);
        let info = read_info(&path).with_context(|| path.display().to_string())?;
        for name in &sources.datasets {
            let source = named(&info, name, &data.dataset_dir, objective);
            resolved.push(source.with_context(|| format!("{}: dataset {name:?}", path.display()))?);
        }
    }
    Ok(resolved)
}

/// A file, or the data files anywhere in a folder, by name.
fn expand(path: &Path, objective: Objective) -> Result<Vec<DataFile>> {
    let shown = path.display();
    let metadata = fs::metadata(path).with_context(|| {
        format!("{shown}: cannot open the data (a relative path starts at the working directory)")
    })?;
    if metadata.is_dir() {
        let mut files = Vec::new();
        walk(path, &mut HashSet::new(), &mut files)?;
        // Beside conversations, a text file is a README or a licence.
        files.retain(|file| file.format != Format::Text || objective == Objective::Pretrain);
        ensure!(
            !files.is_empty(),
            "{shown}: the folder holds no {} file (.txt counts only when `task_type` is pretrain)",
            Format::EXTENSIONS
        );
        return Ok(files);
    }
    ensure!(metadata.is_file(), "{shown}: data is read more than once, so save it to a file first");
    let format = if path.extension().is_some() { Format::of(path) } else { Some(Format::Json) };
    let format = format.with_context(|| {
        format!("{shown}: unpack, export or rename the file to {}", Format::EXTENSIONS)
    })?;
    Ok(vec![DataFile { path: path.to_owned(), format }])
}

fn walk(folder: &Path, visited: &mut HashSet<PathBuf>, files: &mut Vec<DataFile>) -> Result<()> {
    let listing = || format!("{}: cannot list the folder", folder.display());
    // Links may lead in a circle.
    if !visited.insert(folder.canonicalize().with_context(listing)?) {
        return Ok(());
    }
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let mut names: Vec<_> =
        entries.with_context(listing)?.iter().map(fs::DirEntry::file_name).collect();
    names.retain(|name| !name.as_encoded_bytes().starts_with(b".") && name != INFO_FILE);
    names.sort();
    for path in names.iter().map(|name| folder.join(name)) {
        if path.is_dir() {
            walk(&path, visited, files)?;
        } else if let Some(format) = Format::of(&path) {
            files.push(DataFile { path, format });
        }
    }
    Ok(())
}

/// One entry of LLaMA-Factory's `dataset_info.json`.
#[derive(Deserialize)]
struct Info {
    file_name: Option<PathBuf>,
    #[serde(default)]
    ranking: bool,
    #[serde(default)]
    columns: BTreeMap<String, Option<String>>,
    #[serde(default)]
    tags: BTreeMap<String, String>,
    num_samples: Option<Value>,
}

fn read_info(path: &Path) -> Result<Map<String, Value>> {
    let bytes = fs::read(path).context(
        "cannot read the list of datasets; set `dataset_dir` to its folder, or give the data as \
         `train_file`",
    )?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "the bytes are not valid UTF-8; save the file as UTF-8");
    serde_json::from_str(&text).context("not a valid JSON object")
}

fn named(
    all: &Map<String, Value>,
    name: &str,
    folder: &Path,
    objective: Objective,
) -> Result<Source> {
    let entry =
        all.get(name).ok_or_else(|| match nearest(name, all.keys().map(String::as_str)) {
            Some(nearest) => anyhow!("there is no such entry; did you mean {nearest:?}?"),
            None => anyhow!("there is no such entry"),
        })?;
    let info = Info::deserialize(entry)?;
    ensure!(
        info.num_samples.is_none_or(|count| count.is_null()),
        "\"num_samples\" is not supported; remove it and set `max_samples`"
    );
    let file = info.file_name.context(
        "it has no \"file_name\", and data is not fetched from a hub; download its files and name \
         them there",
    )?;
    let is_dpo = matches!(objective, Objective::Dpo { .. });
    ensure!(
        is_dpo || !info.ranking,
        "it holds preference pairs; set `stage` (or `task_type`) to dpo"
    );

    // As in LLaMA-Factory, these count only when `columns` names them.
    let mut layout = Layout { history: vec![], system: vec![], tools: vec![], ..Layout::default() };
    layout.query.truncate(1);
    if !is_dpo {
        layout.chosen.clear();
    }
    if info.columns.contains_key("prompt") && !info.columns.contains_key("messages") {
        layout.messages.clear();
    }
    for (part, column) in info.columns {
        let names = match part.as_str() {
            "prompt" if objective == Objective::Pretrain => &mut layout.text,
            "prompt" => &mut layout.prompt,
            "query" => &mut layout.query,
            "response" => &mut layout.response,
            "history" => &mut layout.history,
            "system" => &mut layout.system,
            "tools" => &mut layout.tools,
            "messages" => &mut layout.messages,
            "chosen" => &mut layout.chosen,
            "rejected" => &mut layout.rejected,
            _ if column.is_none() => continue,
            _ => bail!(
                "the column {part:?} is not supported; there are prompt, query, response, \
                 history, system, tools, messages, chosen and rejected"
            ),
        };
        *names = column.into_iter().filter(|column| !column.is_empty()).collect();
    }
    // A set whose prompt is its "input" must not get that text twice.
    layout.query.retain(|name| !layout.prompt.contains(name) && !layout.response.contains(name));
    for (tag, spelling) in info.tags {
        match tag.as_str() {
            "role_tag" => layout.role = vec![spelling],
            "content_tag" => layout.content = vec![spelling],
            "user_tag" => layout.roles.insert(0, (spelling, Role::User)),
            "assistant_tag" => layout.roles.insert(0, (spelling, Role::Assistant)),
            "system_tag" => layout.roles.insert(0, (spelling, Role::System)),
            "function_tag" => layout.roles.insert(0, (spelling, Role::FunctionCall)),
            "observation_tag" => layout.roles.insert(0, (spelling, Role::Observation)),
            _ => bail!(
                "the tag {tag:?} is unknown; there are role_tag, content_tag, user_tag, \
                 assistant_tag, system_tag, function_tag and observation_tag"
            ),
        }
    }
    Ok(Source { files: expand(&folder.join(file), objective)?, layout })
}
