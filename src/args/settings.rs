//! The checked value of every key, with where it came from.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::flags::{CommandLine, key_part};
use super::foreign::{self, FOREIGN, Foreign, Handling};
use super::keys::{self, KeyRole};
use super::kind::{KeyType, ensure_inactive};
use super::{file, nearest, normalise};
use crate::terminal::holds_token;

/// Where a value came from. A later variant overrides an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Level {
    Default,
    File,
    Flags,
}

#[derive(Clone, Debug)]
pub(super) struct Stated {
    pub value: Value,
    /// The name under which the user gave it.
    pub spelling: String,
    pub level: Level,
}

impl Stated {
    /// The same entry with its value translated for another key.
    pub fn meaning(&self, value: impl Into<Value>) -> Self {
        Self { value: value.into(), ..self.clone() }
    }

    /// Picks the entry of higher precedence. At equal precedence, disagreement is an error.
    pub fn overriding(self, other: Self, subject: &str) -> Result<Self> {
        if self.level == other.level && self.value != other.value {
            bail!("{} and {} disagree about {subject}; keep one", self.spelling, other.spelling);
        }
        Ok(if other.level > self.level { other } else { self })
    }
}

#[derive(Default)]
pub(super) struct Settings {
    pub file: Option<PathBuf>,
    entries: BTreeMap<String, Stated>,
    /// Every name that the user wrote, since some reveal the tool that the file was made for.
    spellings: BTreeSet<String>,
    /// Names that were given and do nothing in this run.
    pub ineffective: BTreeSet<String>,
    pub notices: Vec<String>,
}

impl Settings {
    /// Reports every wrong key at once, so that a file is fixed in one round.
    pub fn load(line: CommandLine) -> Result<Self> {
        let in_file = line.file.as_deref().map(file::read).transpose()?.unwrap_or_default();
        let mut settings = Self { file: line.file, ..Self::default() };
        let mut problems = Vec::new();
        let mut typed = BTreeMap::<String, Stated>::new();
        for (level, entries) in [(Level::File, in_file), (Level::Flags, line.entries)] {
            for (name, value) in entries {
                if name.starts_with(['$', '_', '#']) || name.starts_with("//") {
                    continue; // `$schema`, and the ways in which people put comments in JSON.
                }
                let entry = Stated { value, spelling: normalise(&name), level };
                settings.spellings.insert(entry.spelling.clone());
                let name = keys::find(&entry.spelling).map_or(&*entry.spelling, |key| key.name);
                if let Some(clash) = typed.get(name).and_then(|earlier| clash(earlier, &entry)) {
                    problems.push(settings.place(level) + &clash);
                }
                typed.insert(name.to_owned(), entry);
            }
        }
        for entry in typed.into_values() {
            let place = settings.place(entry.level);
            if let Err(problem) = settings.add(entry) {
                problems.push(format!("{place}{problem:#}"));
            }
        }
        const SHOWN: usize = 12;
        if problems.len() > SHOWN {
            let more = problems.split_off(SHOWN).len();
            problems.push(format!("and {more} more"));
        }
        if problems.is_empty() { Ok(settings) } else { bail!(problems.join("\n")) }
    }

    fn place(&self, level: Level) -> String {
        match (&self.file, level) {
            (Some(file), Level::File) => format!("{}: ", file.display()),
            _ => String::new(),
        }
    }

    fn add(&mut self, entry: Stated) -> Result<()> {
        let name = &entry.spelling;
        let named = |problem| anyhow::anyhow!("{name} {problem:#}");
        if let Some(key) = keys::find(name) {
            // Every other value is saved with the results, so it must not contain a token.
            ensure!(
                matches!(key.kind, KeyType::Secret) || !holds_token(&entry.value.to_string()),
                "the value of {name} holds a Hub token; give that as hub_token, or in HF_TOKEN"
            );
            let value = key.kind.read(&entry.value).map_err(named)?;
            if !value.is_null() {
                self.entries.insert(key.name.into(), entry.meaning(value));
            }
        } else if let Some(Foreign { handling, reason, .. }) = foreign::find(name) {
            if let Handling::RefusedUnless(inactive) = handling {
                ensure_inactive(&entry.value, inactive, reason).map_err(named)?;
            }
            self.ineffective.insert(entry.spelling);
        } else {
            let ours = keys::all().flat_map(keys::Key::spellings);
            let others = FOREIGN.iter().flat_map(Foreign::names).filter(|it| !it.ends_with('*'));
            let name = key_part(name);
            match nearest(&name, ours.chain(others)) {
                Some(guess) => match foreign::find(guess) {
                    Some(Foreign { handling: Handling::RefusedUnless(_), reason, .. }) => bail!(
                        "unknown key \"{name}\"; the nearest, \"{guess}\", is not supported: {reason}"
                    ),
                    _ => bail!("unknown key \"{name}\"; did you mean \"{guess}\"?"),
                },
                None if entry.value.is_object() => {
                    bail!("unknown key \"{name}\"; keys stand at the top level, not in sections")
                }
                None => bail!("unknown key \"{name}\"; `trainer keys` lists them all"),
            }
        }
        Ok(())
    }

    pub fn spelled(&self, spelling: &str) -> bool {
        self.spellings.contains(spelling)
    }

    pub fn stated(&self, name: &str) -> Option<&Stated> {
        self.entries.get(name).filter(|entry| entry.level > Level::Default)
    }

    pub fn value(&self, name: &str) -> Value {
        let key = keys::find(name).expect("the name is in the table of keys");
        self.entries.get(name).map_or_else(|| key.default(), |entry| entry.value.clone())
    }

    /// `T` is an `Option` for a key that may have no value.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> T {
        serde_json::from_value(self.value(name)).expect("the value was checked against its kind")
    }

    pub fn list<T: DeserializeOwned>(&self, name: &str) -> Vec<T> {
        self.get::<Option<_>>(name).unwrap_or_default()
    }

    pub fn take(&mut self, name: &str) -> Option<Stated> {
        self.entries.remove(name)
    }

    pub fn put(&mut self, name: &str, entry: Stated) {
        self.entries.insert(name.into(), entry);
    }

    /// Adds what another key implies about this one.
    pub fn imply(&mut self, name: &str, implied: Stated) -> Result<()> {
        let entry = match self.take(name) {
            Some(present) => present.overriding(implied, name)?,
            None => implied,
        };
        self.put(name, entry);
        Ok(())
    }

    /// Gives a key this value unless it has one, and says whether it did.
    pub fn default_to(&mut self, name: &str, value: impl Into<Value>) -> bool {
        let is_absent = !self.entries.contains_key(name);
        if is_absent {
            self.put(
                name,
                Stated { value: value.into(), spelling: name.into(), level: Level::Default },
            );
        }
        is_absent
    }

    /// Forgets a key that does nothing in this run, and notes it if it had a value of its own.
    pub fn discard(&mut self, name: &str) {
        let Some(entry) = self.take(name) else { return };
        if entry.level > Level::Default && entry.value != self.value(name) {
            self.ineffective.insert(entry.spelling);
        }
    }

    /// The values that describe the run, in the table's order.
    pub fn resolved(&self, unused: &[&str]) -> Map<String, Value> {
        keys::all()
            .filter(|key| key.role != KeyRole::Translated && !matches!(key.kind, KeyType::Secret))
            .filter(|key| !unused.contains(&key.name))
            .map(|key| (key.name.to_owned(), self.value(key.name)))
            .filter(|(_, value)| !value.is_null())
            .collect()
    }
}

fn clash(earlier: &Stated, later: &Stated) -> Option<String> {
    let read = |entry: &Stated| {
        let checked = keys::find(&entry.spelling).and_then(|key| key.kind.read(&entry.value).ok());
        checked.unwrap_or_else(|| entry.value.clone())
    };
    let (first, second) = (key_part(&earlier.spelling), key_part(&later.spelling));
    let differ = earlier.level == later.level && read(earlier) != read(later);
    differ.then(|| match first == second {
        true => format!("{first} is given twice, with different values; keep one"),
        false => {
            format!("{first} and {second} are the same key, with different values; keep one")
        }
    })
}
