//! Where a checkpoint keeps its text model, which is not always where transformers' classes do.

use crate::model::Modules;
use crate::model::checkpoint::TensorFiles;

/// What comes before `layers` and before `lm_head`: in a wrapper class, in the files of the wrappers
/// from before transformers 4.52, and in a text model.
const PREFIXES: [[&str; 2]; 3] =
    [["model.language_model.", ""], ["language_model.model.", "language_model."], ["model.", ""]];

/// Turns the names of modules into those in a checkpoint, and back.
#[derive(Clone, Copy, Debug, Default)]
pub struct TextPrefix {
    of_modules: [&'static str; 2],
    in_files: [&'static str; 2],
}

impl TextPrefix {
    pub(super) fn find(checkpoint: &TensorFiles, modules: &Modules) -> Self {
        let layers = |[prefix, _]: &[&str; 2]| format!("{prefix}layers");
        let is_stored = |prefixes: &[&str; 2]| {
            let layers = layers(prefixes);
            checkpoint.names().any(|name| name.starts_with(&layers))
        };
        let of_modules = PREFIXES.into_iter().find(|prefixes| layers(prefixes) == modules.layers);
        let both = of_modules.zip(PREFIXES.into_iter().find(is_stored));
        both.map_or_else(Self::default, |(of_modules, in_files)| Self { of_modules, in_files })
    }

    pub(super) fn module_name(self, stored: &str) -> String {
        moved(stored, self.in_files, self.of_modules)
    }

    pub fn stored_name(self, name: &str) -> String {
        moved(name, self.of_modules, self.in_files)
    }
}

fn moved(name: &str, [decoder, head]: [&str; 2], to: [&str; 2]) -> String {
    match name.strip_prefix(head).filter(|rest| rest.starts_with("lm_head.")) {
        Some(rest) => format!("{}{rest}", to[1]),
        None => name.strip_prefix(decoder).map_or(name.into(), |rest| format!("{}{rest}", to[0])),
    }
}
