//! All text on its way to a terminal or a log. It may quote files and command lines, so whatever
//! could steer a terminal is spelled out, and Hub tokens are hidden.

use std::io::Write;
use std::ops::Range;

// These replace the standard macros everywhere. A run outlives its terminal, so a failed write is
// no error.
macro_rules! println {
    () => { println!("") };
    ($($text:tt)+) => { print!("{}\n", $crate::terminal::safe(&format!($($text)+))) };
}

macro_rules! eprintln {
    ($($text:tt)+) => { eprint!("{}\n", $crate::terminal::safe(&format!($($text)+))) };
}

// These two are for our own styled text, which must quote nothing. They honour `NO_COLOR`.
macro_rules! print {
    ($($text:tt)+) => { $crate::terminal::write(anstream::stdout(), &format!($($text)+)) };
}

macro_rules! eprint {
    ($($text:tt)+) => { $crate::terminal::write(anstream::stderr(), &format!($($text)+)) };
}

pub(crate) fn write(mut stream: impl Write, text: &str) {
    stream.write_all(text.as_bytes()).ok();
}

const HIDDEN: &str = "<hidden>";
/// `hf_` and 34 letters.
const TOKEN_BYTES: usize = 37;
/// So many in a row may be most of a token, and the name of a folder has far fewer.
const RANDOM_LETTERS: usize = 24;
/// The endings of the keys and variables that take a token.
const TOKEN_KEYS: [&str; 4] = ["hub_token", "hub-token", "auth_token", "hf_token"];

/// `text` as it may be shown, with its lines and tabs.
pub fn safe(text: &str) -> String {
    let mut shown = String::new();
    let mut rest = text;
    while let Some(token) = find_token(rest) {
        shown.extend([&rest[..token.start], HIDDEN]);
        rest = &rest[token.end..];
    }
    inert(&(shown + rest), |character| matches!(character, '\n' | '\t').then_some(true))
}

/// `text`, with whatever could steer a terminal spelled as an escape. `allowed` overrules that for
/// the characters of which it has an opinion.
pub fn inert(text: &str, allowed: impl Fn(char) -> Option<bool>) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        let reorders = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if allowed(character).unwrap_or(!character.is_control() && !reorders) {
            shown.push(character);
        } else {
            shown.extend(character.escape_default());
        }
    }
    shown
}

/// Whether `text` has a token beyond doubt, and no long name that merely starts as one does.
pub fn holds_token(text: &str) -> bool {
    let follows_key = |at| text[..at].to_lowercase().contains("token");
    find_token(text).is_some_and(|token| token.len() == TOKEN_BYTES || follows_key(token.start))
}

/// The first thing in `text` that looks like a token, or stands where one would.
fn find_token(text: &str) -> Option<Range<usize>> {
    let ends_with = |text: &str, ending: &str| {
        let tail = text.get(text.len().saturating_sub(ending.len())..);
        tail.is_some_and(|tail| tail.eq_ignore_ascii_case(ending))
    };
    text.match_indices(['h', ':', '=', '：']).find_map(|(at, found)| {
        let before = &text[..at];
        if found != "h" {
            TOKEN_KEYS.iter().find(|key| ends_with(before, key))?;
            let value = text[at + found.len()..].trim_start_matches(['"', '\'', '\\']);
            let word = value.split(|c: char| c.is_whitespace() || "\"'".contains(c)).next()?;
            let start = text.len() - value.len();
            return (!word.is_empty()).then_some(start..start + word.len());
        }
        let rest = text[at..].strip_prefix("hf_")?;
        let letters = rest.bytes().take(512);
        let letters = letters.take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_');
        let word = &rest[..letters.count()];
        let follows_key = ends_with(before.trim_end_matches(|c| ":= \"'\\".contains(c)), "token");
        let is_random = word.split('_').any(|part| part.len() >= RANDOM_LETTERS);
        (is_random && !before.ends_with(char::is_alphabetic) || follows_key && word != "hub_token")
            .then_some(at..at + 3 + word.len())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_and_escapes_go_and_other_text_stays() {
        let token = format!("hf_{}", "aB".repeat(17));
        for (text, shown) in [
            (&*format!("https://me:{token}@host {token}"), "https://me:<hidden>@host <hidden>"),
            ("\"hub_token:abc\" HF_TOKEN='abc'", "\"hub_token:<hidden>\" HF_TOKEN='<hidden>'"),
            ("hub_tokenhf_a token: hf_b", "hub_token<hidden> token: <hidden>"),
            ("a\x1b[2J\u{9b}\r\u{202e}\n\tb", "a\\u{1b}[2J\\u{9b}\\r\\u{202e}\n\tb"),
        ] {
            assert_eq!(safe(text), shown);
        }
        let plain = "hub_token: 你 /hf_models/llama_2_7b_chat_with_long_name, token hf_hub_token";
        assert_eq!(safe(plain), plain);
        assert!(holds_token(&token) && holds_token("out hub_token:abc"));
        assert!(!holds_token("out/Llama-2-7b-hf_SupervisedFineTuneOnSupportMail"));
    }
}
