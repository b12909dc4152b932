//! The features that a template has syntax for. Everything else reaches it as plain messages.

use serde_json::Value;

#[derive(Clone, Copy)]
pub struct Support {
    pub system: bool,
    pub definitions: Definitions,
    pub calls: Option<Calls>,
    /// Text beside a call.
    pub remarks: bool,
    /// False if a call's id must be nine letters and digits, as in Mistral's.
    pub any_id: bool,
    /// The role under which it takes a tool's result.
    pub result_role: &'static str,
    /// Whether a result cannot do without the name of its function.
    pub result_name: bool,
    /// Whether a result may be an object, a list, and a number or truth value.
    pub result_values: [bool; 3],
    pub reasoning: Reasoning,
    /// Alpaca's `input`.
    pub input: bool,
}

/// How it takes the definitions of tools.
#[derive(Clone, Copy, PartialEq)]
pub enum Definitions {
    /// Not at all, so they are listed in the system message.
    Listed,
    /// As `tools`, each as the record has it.
    AsGiven,
    /// As `tools`, each in OpenAI's wrapper.
    Wrapped,
    /// As `tools`, each without the wrapper.
    Bare,
    /// As the `tools` of the system message, as GLM-4's does.
    OnSystem,
}

/// How it takes `tool_calls`.
#[derive(Clone, Copy)]
pub struct Calls {
    /// The arguments are JSON text.
    pub encoded: bool,
    /// The content beside them is none, not empty.
    pub null_content: bool,
}

/// How it takes an answer's reasoning.
#[derive(Clone, Copy, PartialEq)]
pub enum Reasoning {
    /// In this field of the message.
    Field(&'static str),
    /// As a part of the content, with the type `thinking`.
    Part,
    /// As a `<think>` block in the text.
    Inline,
    /// It removes such a block from every answer.
    Stripped,
    /// It would write a second block beside it.
    Doubled,
}

impl Default for Support {
    fn default() -> Self {
        Self {
            system: true,
            definitions: Definitions::Listed,
            calls: None,
            remarks: true,
            any_id: false,
            result_role: "user",
            result_name: false,
            result_values: [false; 3],
            reasoning: Reasoning::Inline,
            input: false,
        }
    }
}

impl Support {
    pub fn takes_result(&self, value: &Value) -> bool {
        let [object, list, scalar] = self.result_values;
        match value {
            Value::Object(_) => object,
            Value::Array(_) => list,
            _ => scalar,
        }
    }
}
