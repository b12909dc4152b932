//! The first release's record, which names every file that a run might write and has no hashes.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde_json::{Map, Value};

use super::record::{FILE, RunRecord};
use super::{DOCUMENTS, Identity};
use crate::model::hub::ADAPTER_FILES;
use crate::model::read_json;
use crate::store::checkpoint::Checkpoint;
use crate::store::checksum::{is_from_elsewhere, is_tensors};
use crate::store::ownership::Written;

const LOG: &str = "train.log";
const FIGURES: [&str; 3] = ["train_results.json", "eval_results.json", "predict_results.json"];
const ALL_FIGURES: &str = "all_results.json";
/// How long it may take to copy a folder's small files.
const COPYING: Duration = Duration::from_millis(100);

impl RunRecord {
    /// A result's hashes are those of the checkpoint that it equals. Any other file is judged by its
    /// content and its time.
    pub fn of_first_release(folder: &Path) -> Result<Self> {
        let RunRecord { identity, base_commit, finished, files, results, resumed_from, .. } =
            read_json::<RunRecord<Vec<PathBuf>>>(&folder.join(FILE))?;
        let twins = if finished { last_and_best(folder) } else { None };
        let last_write = last_write(folder, finished);
        let judge = |name: PathBuf| {
            let path = folder.join(&name);
            let is_result = results.contains(&name);
            let hashes = twins.iter().flatten().filter_map(|twin| twin.hash_of(&name));
            let hashes: Vec<String> = hashes.map(str::to_owned).collect();
            let is_saved_anew = name.ends_with(ADAPTER_FILES[0]) && is_from_elsewhere(&path);
            if is_result && (!hashes.is_empty() || is_saved_anew) {
                return Some((name, Written::Blake3(hashes)));
            }
            // File times are used only where a wrong answer cannot prevent a resume.
            let is_for_editing = match name.to_str()? {
                LOG => false,
                // An unfinished run may write its page after its log.
                "report.html" => finished,
                other if is_result => other.ends_with(".json") || other.ends_with(".jinja"),
                other => DOCUMENTS.contains(&other),
            };
            let is_edited = is_for_editing && modified(&path) > last_write;
            (!is_edited && reads_as_ours(folder, name.to_str()?, &identity))
                .then_some((name, Written::Unchecked))
        };
        let files = files.into_iter().filter(|name| folder.join(name).exists());
        let files = files.filter_map(judge).collect();
        Ok(Self {
            identity,
            base_commit,
            finished,
            files,
            results,
            resumed_from,
            ..Self::default()
        })
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|it| it.modified()).ok()
}

/// A run ends with its record if it finishes, and else with its log. A copy writes the files again in
/// any order, and only the tensors take long.
fn last_write(folder: &Path, finished: bool) -> Option<SystemTime> {
    let folders = Checkpoint::paths_in(folder).unwrap_or_default().into_iter();
    let files = folders.chain([folder.into()]).flat_map(fs::read_dir).flatten().flatten();
    let tensors = files.map(|file| file.path()).filter(|path| is_tensors(path));
    let last = folder.join(if finished { FILE } else { LOG });
    tensors.chain([last]).filter_map(|path| Some(modified(&path)? + COPYING)).max()
}

fn reads_as_ours(folder: &Path, name: &str, identity: &Identity) -> bool {
    let text = |name: &str| fs::read_to_string(folder.join(name)).unwrap_or_default();
    let object = |name: &str| read_json::<Map<_, _>>(&folder.join(name)).unwrap_or_default();
    // `all_results.json` takes its epoch from the training results.
    let is_in = |name: &str, (key, value): (&String, &Value)| {
        key == "epoch" || object(name).get(key) == Some(value)
    };
    match name {
        LOG => text(LOG).lines().all(|line| {
            line.split(' ').next().is_some_and(|time| humantime::parse_rfc3339(time).is_ok())
        }),
        "README.md" => {
            let card = text(name);
            card.contains("<!-- Written by trainer. -->") && card.ends_with("shows its course.\n")
        }
        "train_args.json" => {
            let arguments = object(name);
            let simple = arguments.iter().filter(|(_, it)| it.is_number() || it.is_boolean());
            let stated = Identity(simple.map(|(key, it)| (key.clone(), it.to_string())).collect());
            stated.difference(identity).is_none()
                && text(name) == format!("{:#}\n", Value::Object(arguments))
        }
        ALL_FIGURES => {
            let all = object(name);
            !all.is_empty() && all.iter().all(|it| FIGURES.iter().any(|part| is_in(part, it)))
        }
        _ if FIGURES.contains(&name) => {
            let figures = object(name);
            let loss = name.replace("results.json", "loss");
            figures.contains_key(&loss) && figures.iter().all(|it| is_in(ALL_FIGURES, it))
        }
        _ => true,
    }
}

fn last_and_best(folder: &Path) -> Option<Vec<Checkpoint>> {
    let state: Value = read_json(&folder.join("trainer_state.json")).ok()?;
    let last = Checkpoint::open(&Checkpoint::path_in(folder, state["global_step"].as_u64()?));
    let best = state["best_model_checkpoint"].as_str().and(state["best_global_step"].as_u64());
    let best = best.map(|step| Checkpoint::open(&Checkpoint::path_in(folder, step)));
    [last].into_iter().chain(best).map(Result::ok).collect()
}
