//! Mistral Small 3.1 and later: Mistral or Ministral 3 with a vision tower.

use super::{Family, ministral3, mistral, wrapper};

pub const FAMILY: Family = Family {
    model_type: "mistral3",
    classes: &["Mistral3ForConditionalGeneration"],
    describe: |config| wrapper::describe(config, &[mistral::FAMILY, ministral3::FAMILY]),
};
