//! SentencePiece's normalisation: the model's own character map, then its rules for spaces.

use anyhow::{Context, Result, ensure};

use super::trie::Trie;
use crate::text::tokenizer::tokens::NormalizedText;

/// What a space is called in a piece.
pub const SPACE: char = '▁';

/// For either side of a rule. NFKC's longest has 33.
const MAX_RULE_BYTES: usize = 128;

#[derive(Default)]
pub struct Normalizer {
    /// A double-array trie from byte strings to offsets in `replacements`.
    units: Vec<u32>,
    /// Strings that end in NUL.
    replacements: String,
    /// Runs of spaces become one, and those at either end go.
    squeeze_spaces: bool,
}

impl Normalizer {
    pub fn new(character_map: &[u8], squeeze_spaces: bool) -> Result<Self> {
        let mut normalizer = Self { squeeze_spaces, ..Self::default() };
        if let Some((size, rest)) = character_map.split_first_chunk() {
            let (units, replacements) = rest
                .split_at_checked(u32::from_le_bytes(*size) as usize)
                .context("its character map ends too early")?;
            normalizer.units =
                units.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
            normalizer.replacements = str::from_utf8(replacements)?.to_owned();
            ensure!(
                normalizer.replacements.split('\0').all(|text| text.len() <= MAX_RULE_BYTES),
                "its character map has a rule longer than the limit of {MAX_RULE_BYTES} bytes"
            );
        }
        Ok(normalizer)
    }

    /// `text` as the pieces spell it, after a space if `prefix`. The pieces in `kept` stay as they are.
    pub fn apply(&self, text: &str, prefix: bool, kept: &Trie) -> NormalizedText {
        let mut out = NormalizedText::of(text);
        if prefix {
            out.push(SPACE, 0);
        }
        let mut at = 0;
        let mut after_space = true;
        while at < text.len() {
            let rest = &text[at..];
            let unchanged = |length: usize| (&rest[..length], length);
            let (mut replacement, length) = match kept.prefixes(rest).last() {
                Some((_, length)) => unchanged(length),
                None => self.longest(rest).unwrap_or_else(|| unchanged(rest.ceil_char_boundary(1))),
            };
            if self.squeeze_spaces && after_space {
                replacement = replacement.trim_start_matches(' ');
            }
            for character in replacement.chars() {
                after_space = character == ' ';
                out.push(if after_space { SPACE } else { character }, at);
            }
            at += length;
        }
        while self.squeeze_spaces && out.text.ends_with(SPACE) {
            out.pop();
        }
        out
    }

    /// The replacement and length of the longest start of `text` that the map has.
    fn longest(&self, text: &str) -> Option<(&str, usize)> {
        let children = |unit: u32| ((unit >> 10) << ((unit & 0x200) >> 6)) as usize;
        let mut node = children(*self.units.first()?);
        let mut longest = None;
        for (length, byte) in (1..=MAX_RULE_BYTES).zip(text.bytes()) {
            node ^= usize::from(byte);
            match self.units.get(node) {
                Some(&unit) if unit & 0x8000_00ff == u32::from(byte) => {
                    node ^= children(unit);
                    if unit & 0x100 != 0 && text.is_char_boundary(length) {
                        longest = Some((node, length));
                    }
                }
                _ => break,
            }
        }
        let (leaf, length) = longest?;
        let start = (self.units.get(leaf)? & 0x7fff_ffff) as usize;
        Some((self.replacements.get(start..)?.split('\0').next()?, length))
    }
}

/// ChatGLM-6B's own step before SentencePiece: line ends, tabs and runs of spaces become pieces.
pub fn name_white_space(text: &str) -> NormalizedText {
    const LONGEST_BLANK: usize = 80;
    let mut out = NormalizedText::of(text);
    let mut at = 0;
    while let Some(character) = text[at..].chars().next() {
        let blank = text[at..].bytes().take(LONGEST_BLANK).take_while(|&byte| byte == b' ').count();
        let mut spell = |name: &str| name.chars().for_each(|letter| out.push(letter, at));
        match character {
            '\n' => spell("<n>"),
            '\t' => spell("<|tab|>"),
            ' ' if blank > 1 => spell(&format!("<|blank_{blank}|>")),
            _ => out.push(character, at),
        }
        at += character.len_utf8().max(blank);
    }
    out
}

/// The white space that `name_white_space` writes as `piece`.
pub fn named_white_space(piece: &str) -> Option<String> {
    match piece {
        "<n>" => Some("\n".to_owned()),
        "<|tab|>" => Some("\t".to_owned()),
        _ => {
            let count: u8 = piece.strip_prefix("<|blank_")?.strip_suffix("|>")?.parse().ok()?;
            Some(" ".repeat(count.into()))
        }
    }
}
