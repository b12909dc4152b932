//! Tokenizers and chat templates.

mod conversation;
mod encoded;
mod shown;
mod template;
mod tokenizer;

pub use conversation::{Conversation, Message, Role};
pub use encoded::{Encoded, Kind, Piece};
pub use shown::inert;
pub use template::{Defaults, Template};
pub use tokenizer::{PlainStream, StreamDecoder, Tokenizer};
