//! Ministral: Mistral with the window in some layers only. The `mistral` family reads that too.

use super::{Family, mistral};

pub const FAMILY: Family = Family {
    model_type: "ministral",
    classes: &["MinistralForCausalLM", "MistralForCausalLM"],
    describe: mistral::describe,
};
