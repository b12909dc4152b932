//! Byte-level BPE, as in tiktoken and in the `tokenizer.json` of LLaMA 3, Qwen and SmolLM.

use std::sync::OnceLock;

use anyhow::Result;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::util::pool::Pool;
use regex_automata::{Anchored, Input};
use rustc_hash::FxHashMap;
use unicode_normalization::char::canonical_combining_class;
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::merges::{Merges, NO_TOKEN, Word};
use super::tokens::{NormalizedText, TokenOffsets};

/// How every pattern of this kind ends: white space leaves its last character to the next word.
pub(super) const SPACES: &str = r"|\s+(?!\S)|\s+";

/// How a text is cut into words, which no token crosses.
pub(super) struct PreTokenizer {
    /// The pattern less `SPACES`, then `\s+`. Doing the look-ahead by hand lets a DFA do the rest.
    patterns: DFA,
    caches: Pool<Option<Cache>>,
    /// Every digit is cut out first.
    lone_digits: bool,
}

impl PreTokenizer {
    /// `None` for a pattern that needs backtracking.
    pub fn new(pattern: &str, lone_digits: bool) -> Option<Self> {
        let possessive = ["?+", "*+", "++", "}+"].iter().any(|quantifier| {
            pattern.replace("{L}", "").replace("{N}", "").replace("{M}", "").contains(quantifier)
        });
        let words = pattern.strip_suffix(SPACES).filter(|_| !possessive)?;
        let patterns = DFA::new_many(&[words, r"\s+"]).ok()?;
        Some(Self { patterns, caches: Pool::new(|| None), lone_digits })
    }

    /// Gives `word` the end of each word in turn.
    fn split(&self, text: &str, mut word: impl FnMut(usize)) -> Result<()> {
        let mut cache = self.caches.get();
        let cache = cache.get_or_insert_with(|| self.patterns.create_cache());
        let mut start = 0;
        if self.lone_digits {
            for (at, digit) in text.match_indices(char::is_numeric) {
                self.split_section(&text[..at], start, cache, &mut word)?;
                start = at + digit.len();
                word(start);
            }
        }
        self.split_section(text, start, cache, &mut word)
    }

    fn split_section(
        &self,
        text: &str,
        mut at: usize,
        cache: &mut Cache,
        word: &mut impl FnMut(usize),
    ) -> Result<()> {
        // What the pattern passes over is a word too.
        let mut passed_over = false;
        while at < text.len() {
            let input = Input::new(text).range(at..).anchored(Anchored::Yes);
            let found = self.patterns.try_search_fwd(cache, &input)?;
            let Some(found) = found.filter(|found| found.offset() > at) else {
                (at, passed_over) = (text.ceil_char_boundary(at + 1), true);
                continue;
            };
            if std::mem::take(&mut passed_over) {
                word(at);
            }
            let last = text.floor_char_boundary(found.offset() - 1);
            let leaves_last = found.pattern().as_usize() == 1 && found.offset() < text.len();
            at = if leaves_last && last > at { last } else { found.offset() };
            word(at);
        }
        if passed_over {
            word(at);
        }
        Ok(())
    }
}

pub(super) struct ByteLevel {
    pre_tokenizer: PreTokenizer,
    nfc: bool,
    merges: Merges,
    byte_ids: [u32; 256],
    /// Each token's id and, once known, whether a word spelled like it is that one token. Most
    /// words are, which spares them the merging.
    words: FxHashMap<Box<[u8]>, (u32, OnceLock<bool>)>,
}

impl ByteLevel {
    /// With `whole_words`, a word found in `token_bytes` is one token whatever the merges would give.
    pub fn new(
        pre_tokenizer: PreTokenizer,
        nfc: bool,
        token_bytes: &[Vec<u8>],
        merges: Merges,
        whole_words: bool,
    ) -> Self {
        let known = if whole_words { OnceLock::from(true) } else { OnceLock::new() };
        let words: FxHashMap<Box<[u8]>, _> = (0..)
            .zip(token_bytes)
            .map(|(id, decoded)| (decoded.as_slice().into(), (id, known.clone())))
            .collect();
        let byte_ids = std::array::from_fn(|byte| {
            words.get(&[byte as u8][..]).map_or(NO_TOKEN, |word| word.0)
        });
        Self { pre_tokenizer, nfc, merges, byte_ids, words }
    }

    pub fn encode(&self, text: &str, out: &mut TokenOffsets) -> Result<()> {
        if !self.nfc || text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes {
            return self.encode_normalised(text, out);
        }
        let composed = compose(text);
        let first = out.ids.len();
        self.encode_normalised(&composed.text, out)?;
        composed.map_back(first, out);
        Ok(())
    }

    fn encode_normalised(&self, text: &str, out: &mut TokenOffsets) -> Result<()> {
        let mut word = Word::default();
        let mut start = 0;
        self.pre_tokenizer.split(text, |end| {
            let bytes = &text.as_bytes()[start..end];
            match self.words.get(bytes) {
                Some((id, whole)) if *whole.get_or_init(|| self.merges_into(bytes, *id)) => {
                    out.push(*id, end);
                }
                _ => self.merge(bytes, start, &mut word, |id, end| out.push(id, end)),
            }
            start = end;
        })
    }

    fn merges_into(&self, bytes: &[u8], token: u32) -> bool {
        let mut same = false;
        self.merge(bytes, 0, &mut Word::default(), |id, _| same = id == token);
        same
    }

    fn merge(&self, bytes: &[u8], start: usize, word: &mut Word, emit: impl FnMut(u32, usize)) {
        for (end, &byte) in (start + 1..).zip(bytes) {
            // SmolLM has no token for some control bytes, and its own tokenizer drops them.
            if self.byte_ids[usize::from(byte)] != NO_TOKEN {
                word.push(self.byte_ids[usize::from(byte)], end);
            }
        }
        word.finish(&self.merges, emit);
    }
}

/// NFC, applied between the characters that nothing before them can combine with.
fn compose(text: &str) -> NormalizedText {
    let stable = |character| {
        canonical_combining_class(character) == 0
            && is_nfc_quick(std::iter::once(character)) == IsNormalized::Yes
    };
    let mut composed = NormalizedText::of(text);
    let mut start = 0;
    for end in text.match_indices(stable).map(|(at, _)| at).chain([text.len()]) {
        text[start..end].nfc().for_each(|character| composed.push(character, start));
        start = end;
    }
    composed
}
