//! A conversation as tokens, each with the part that it plays.

use std::ops::Range;

/// The part that a token plays. Only `System`, `Prompt` and `Answer` tokens may be cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The template's own tokens, which the model is given.
    Frame,
    System,
    /// The text of a user's message or of a tool's result.
    Prompt,
    /// The template's own tokens, which the model must write as part of an answer.
    AnswerFrame,
    /// The text of an answer, with its reasoning.
    Answer,
    /// An answer's tool calls, with the template's tokens among them.
    Call,
    /// The one token that ends an answer; ChatGLM2 has none between rounds. Its label is its id,
    /// except in Baichuan2's template.
    Stop {
        label: u32,
    },
}

impl Kind {
    /// Whether the model writes such tokens, and so learns them.
    pub fn is_trained(self) -> bool {
        matches!(self, Kind::AnswerFrame | Kind::Answer | Kind::Call | Kind::Stop { .. })
    }
}

/// Neighbouring tokens of one kind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    pub kind: Kind,
    /// The answer (or function call), counted from 0, that the piece leads up to or belongs to.
    /// What follows the last answer is in its turn.
    pub turn: usize,
    /// Where the piece lies in `Encoded::ids`; never empty.
    pub tokens: Range<usize>,
}

/// Tokens, and the pieces that cover them in order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Encoded {
    pub ids: Vec<u32>,
    pub pieces: Vec<Piece>,
    /// The earlier answers that the template shows without their reasoning, or after another prompt
    /// than they get in use. Each can be learnt only from the conversation that ends with it.
    pub altered: Vec<usize>,
}

impl Encoded {
    /// Assigns a kind and a turn to the first token that no piece covers yet.
    pub(super) fn assign(&mut self, kind: Kind, turn: usize) {
        let start = self.pieces.last().map_or(0, |piece| piece.tokens.end);
        match self.pieces.last_mut() {
            Some(last) if (last.kind, last.turn) == (kind, turn) => last.tokens.end += 1,
            _ => self.pieces.push(Piece { kind, turn, tokens: start..start + 1 }),
        }
    }
}
