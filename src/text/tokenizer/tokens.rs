//! What the encoders write to, and how positions survive normalisation.

/// What comes before a text, which decides whether SentencePiece puts a space in front of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TextPosition {
    /// Nothing: the text is encoded by itself.
    Start,
    /// An added or special token.
    AfterToken,
    /// More of the same text.
    Within,
}

/// Token ids, each with the byte of the text at which it ends.
pub struct TokenOffsets {
    pub ids: Vec<u32>,
    pub ends: Vec<usize>,
}

impl TokenOffsets {
    /// Empty, with capacity for the usual number of tokens in `text`.
    pub fn expecting(text: &str) -> Self {
        let capacity = text.len() / 3 + 8;
        Self { ids: Vec::with_capacity(capacity), ends: Vec::with_capacity(capacity) }
    }

    pub fn push(&mut self, id: u32, end: usize) {
        self.ids.push(id);
        self.ends.push(end);
    }

    /// Moves the end of every token from the `first` on.
    pub(super) fn move_ends(&mut self, first: usize, moved: impl Fn(usize) -> usize) {
        for end in &mut self.ends[first..] {
            *end = moved(*end);
        }
    }
}

/// A changed copy of a text that knows where each of its bytes came from.
pub(super) struct NormalizedText {
    pub text: String,
    origins: Vec<usize>,
    source_len: usize,
}

impl NormalizedText {
    pub fn of(source: &str) -> Self {
        let capacity = source.len() * 3 / 2;
        let text = String::with_capacity(capacity);
        let origins = Vec::with_capacity(capacity);
        Self { text, origins, source_len: source.len() }
    }

    /// Appends a character that stands for the source at byte `origin`.
    pub fn push(&mut self, character: char, origin: usize) {
        self.text.push(character);
        self.origins.resize(self.text.len(), origin);
    }

    pub fn pop(&mut self) {
        self.text.pop();
        self.origins.truncate(self.text.len());
    }

    /// Turns the ends of the tokens from the `first` on into positions in the source.
    pub fn map_back(&self, first: usize, tokens: &mut TokenOffsets) {
        tokens.move_ends(first, |end| self.origins.get(end).copied().unwrap_or(self.source_len));
    }
}
