//! A dataset that has splits: one on the Hub, a folder that is laid out like one, or plain files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::Encoding;

use super::card::{CARD_FILES, DatasetCard, DatasetConfig};
use super::paths::Search;
use super::patterns::SplitPatterns;
use super::shards::Shards;
use super::{Role, abridged_list, saved};
use crate::args::{Plan, Slice, Source};
use crate::data::file::DataFile;
use crate::data::progress::OnProgress;
use crate::data::read::Format;
use crate::model::hub::{HubAccess, HubDataset};

/// As a `path`, each of these says that `data_files` are local.
const READERS: [&str; 5] = ["json", "csv", "parquet", "text", "arrow"];

pub const NOWHERE: &str = "it is no file or folder here, and cannot be taken from the Hub";

/// The commit of each Hub dataset that a run reads, under the name that a message gives it.
pub type Commits = BTreeMap<String, String>;

pub struct DatasetRepository {
    files: SplitFiles,
    pub config: DatasetConfig,
}

enum SplitFiles {
    Listed(Vec<(String, Vec<DataFile>)>),
    Folder(PathBuf, BTreeSet<String>),
    Hub(Box<HubDataset>),
}

impl DatasetRepository {
    /// One that has only a training split.
    pub fn of_files(files: Vec<DataFile>) -> Self {
        Self::listed(vec![("train".into(), files)])
    }

    fn listed(splits: Vec<(String, Vec<DataFile>)>) -> Self {
        Self { files: SplitFiles::Listed(splits), config: DatasetConfig::default() }
    }

    pub fn open(
        source: &Source,
        search: &Search,
        plan: &Plan,
        commits: &mut Commits,
    ) -> Result<Self> {
        let path = Path::new(&source.path);
        if let Some(stated) =
            source.data_files.as_ref().filter(|_| READERS.contains(&&*source.path))
        {
            let folder = Path::new(source.data_dir.as_deref().unwrap_or_default());
            let split = |(name, patterns): &(String, Vec<String>)| {
                let paths = Vec::from_iter(patterns.iter().map(|pattern| folder.join(pattern)));
                Ok((name.clone(), search.list(&paths)?.into_files()))
            };
            return stated.0.iter().map(split).collect::<Result<_>>().map(Self::listed);
        }
        if !path.is_dir() {
            return Self::pinned(source, plan, commits).context(NOWHERE);
        }
        if let Some(splits) =
            saved::splits(&path.join(source.data_dir.as_deref().unwrap_or_default()))?
        {
            let file = |path| DataFile::new(path, Format::Arrow);
            let split = |(name, paths): (_, Vec<_>)| (name, paths.into_iter().map(file).collect());
            return Ok(Self::listed(splits.into_iter().map(split).collect()));
        }
        let found = search.list(&[path.into()])?.into_files();
        let name = |file: &DataFile| Some(file.path.strip_prefix(path).ok()?.to_str()?.to_owned());
        let mut card = DatasetCard::default();
        let cards = CARD_FILES.map(|name| path.join(name));
        cards.iter().filter(|path| path.is_file()).try_for_each(|path| card.add(path))?;
        let files = SplitFiles::Folder(path.into(), found.iter().filter_map(name).collect());
        Ok(Self { files, config: card.config(source)? })
    }

    /// At the commit that the run has used before, if it has.
    fn pinned(source: &Source, plan: &Plan, commits: &mut Commits) -> Result<Self> {
        let branch = source.revision.as_deref().unwrap_or("main");
        let key = format!("the commit of {} at {branch}", source.path);
        let pinned = commits.get(&key).or(plan.data.earlier.commits.get(&key));
        let revision = Some(pinned.map_or(branch, String::as_str).to_owned());
        let opened = Self::on_hub(source, &HubAccess { revision, ..(&plan.model).into() })?;
        commits.extend(opened.commit().map(|commit| (key, commit.to_owned())));
        Ok(opened)
    }

    pub fn on_hub(source: &Source, access: &HubAccess) -> Result<Self> {
        let name = &source.path;
        ensure!(HubDataset::is_name(name), "{name:?} is not a Hub name (owner/name)");
        let dataset = HubDataset::open(name, access)?;
        let script = format!("{}.py", name.rsplit('/').next().unwrap_or_default());
        ensure!(
            !dataset.files.contains(&script) || source.data_files.is_some(),
            "it is made by the script {script}, and scripts are never run. In an item of \
             `datasets`, name its files with `data_files`, or take the Hub's own export with \
             `revision` refs/convert/parquet and the config as `data_dir`"
        );
        let cards =
            CARD_FILES.map(String::from).into_iter().filter(|it| dataset.files.contains(it));
        let mut card = DatasetCard::default();
        let cards = dataset.fetch(&Vec::from_iter(cards), &mut |_, _, _| {})?;
        cards.iter().try_for_each(|path| card.add(path))?;
        Ok(Self { files: SplitFiles::Hub(Box::new(dataset)), config: card.config(source)? })
    }

    pub fn commit(&self) -> Option<&str> {
        if let SplitFiles::Hub(dataset) = &self.files { Some(&dataset.commit) } else { None }
    }

    /// The files and rows of the source's split, or of the usual one for `role`. No more than `most`
    /// records will be read.
    pub fn select(
        &self,
        source: &Source,
        role: Role,
        may_be_train: bool,
        most: Option<u64>,
        encoding: &'static Encoding,
        progress: OnProgress,
    ) -> Result<Vec<DataFile>> {
        let splits = self.splits()?;
        let slices = match &source.split {
            Some(slices) => slices.parts.clone(),
            None => vec![Slice::whole(role.usual_split(&splits, may_be_train)?)],
        };
        let mut files = Vec::new();
        for slice in slices {
            if splits.contains(&slice.split) {
                files.extend(self.slice(&slice, most, encoding, progress)?);
            } else if slice == Slice::whole("all") {
                for split in &splits {
                    files.extend(self.slice(&Slice::whole(split), most, encoding, progress)?);
                }
            } else {
                bail!("it has no split {:?}; it has {}", slice.split, abridged_list(&splits));
            }
        }
        ensure!(!files.is_empty(), "the slice holds no records");
        Ok(files)
    }

    fn splits(&self) -> Result<Vec<String>> {
        let names = match &self.files {
            SplitFiles::Listed(splits) => {
                return Ok(splits.iter().map(|it| it.0.clone()).collect());
            }
            SplitFiles::Folder(_, names) => names,
            SplitFiles::Hub(dataset) => &dataset.files,
        };
        Ok(SplitPatterns::new(names, &self.config)?.names().into_iter().map(String::from).collect())
    }

    fn slice(
        &self,
        slice: &Slice,
        most: Option<u64>,
        encoding: &'static Encoding,
        progress: OnProgress,
    ) -> Result<Vec<DataFile>> {
        let matching = |names| SplitPatterns::new(names, &self.config)?.files(&slice.split);
        let file = |path: PathBuf| Format::of(&path).map(|format| DataFile::new(path, format));
        let local = match &self.files {
            SplitFiles::Listed(splits) => {
                splits.iter().filter(|it| it.0 == slice.split).flat_map(|it| it.1.clone()).collect()
            }
            SplitFiles::Folder(folder, names) => {
                Vec::from_iter(matching(names)?.iter().filter_map(|name| file(folder.join(name))))
            }
            SplitFiles::Hub(dataset) => {
                let names = matching(&dataset.files)?;
                let fetch = |numbers| {
                    let show =
                        &mut |_: &str, done, total| progress("downloading data", done, total);
                    Ok(dataset.fetch(&names[numbers], show)?.into_iter().filter_map(file).collect())
                };
                let stated_rows = self.config.rows(&slice.split);
                let shards = Shards { count: names.len(), fetch: &fetch, stated_rows, encoding };
                return shards.select(slice, most);
            }
        };
        let fetch = |numbers: std::ops::Range<usize>| Ok(local[numbers].to_vec());
        Shards { count: local.len(), fetch: &fetch, stated_rows: None, encoding }
            .select(slice, None)
    }
}
