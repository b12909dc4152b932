//! A dialogue, before any template has been applied.

/// Who a message is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
    /// The model calls tools. The content is JSON: `{"name": …, "arguments": …}` or a list of those.
    FunctionCall,
    /// What a tool returned.
    Observation,
}

impl Role {
    /// Whether the model writes such messages, and so learns them.
    pub fn is_answer(self) -> bool {
        matches!(self, Role::Assistant | Role::FunctionCall)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub role: Role,
    pub content: String,
    /// The `input` of an Alpaca record. The `alpaca` template gives it a heading; all others put it
    /// on a new line after `content`.
    pub input: Option<String>,
    /// What the model says before a function call, in the same answer.
    pub remark: Option<String>,
    /// What the model thinks before it answers, for the templates that have a form for that.
    pub reasoning: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), input: None, remark: None, reasoning: None }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// The JSON schemas of the tools that the model may call, bare or in OpenAI's wrapper.
    pub tools: Vec<serde_json::Value>,
}

impl From<Vec<Message>> for Conversation {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages, tools: Vec::new() }
    }
}
