//! The last check of a rendered conversation, which holds for any template: every message came out,
//! each answer is in its trained span, and nothing else is.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::entries::Entry;
use super::layout::{Layout, TextKind};
use super::spans::Answer;
use crate::text::ChatRole;

const ADVICE: &str = "change the record, or name another template";

fn subject(entries: &[Entry], index: usize) -> String {
    match entries[index].role {
        ChatRole::System => "a system message".into(),
        ChatRole::User => "a user's message".into(),
        ChatRole::Observation => "a tool's result".into(),
        _ => {
            format!("answer {}", entries[..=index].iter().filter(|it| it.role.is_answer()).count())
        }
    }
}

/// Reasoning may still be missing here, since it is restored later.
pub fn check_complete(layout: &Layout, entries: &[Entry]) -> Result<()> {
    let lost = layout.lost.iter().filter(|(_, part)| *part != TextKind::Reasoning);
    // Answers are checked first, since they matter most.
    if let Some(&(index, part)) = lost.min_by_key(|(index, _)| !entries[*index].role.is_answer()) {
        let is_call = part == TextKind::Json && entries[index].role.is_answer();
        let what = if is_call { "a tool call or an argument in " } else { "" };
        bail!("the template leaves out {what}{}; {ADVICE}", subject(entries, index));
    }
    Ok(())
}

/// The `altered` answers are not trained in this rendering.
pub fn check_trained(
    layout: &Layout,
    entries: &[Entry],
    answers: &[Answer],
    altered: &[usize],
) -> Result<()> {
    for (turn, answer) in answers.iter().enumerate() {
        if !answer.is_trained || altered.binary_search(&turn).is_ok() {
            continue;
        }
        let entry = &entries[answer.entry];
        let span = &answer.bytes;
        let number = turn + 1;
        let first = layout.texts.partition_point(|text| text.end <= span.start);
        let inside = layout.texts[first..].iter().take_while(|text| text.bytes().start < span.end);
        let mut own = 0;
        for text in inside {
            ensure!(
                text.message == answer.entry,
                "the template puts {} inside answer {number}, where it would be trained; {ADVICE}",
                subject(entries, text.message)
            );
            ensure!(
                !text.is_repeat || text.part == TextKind::Json,
                "the template writes answer {number} or its reasoning twice; {ADVICE}"
            );
            own += usize::from(!text.is_repeat);
        }
        let names = entry.calls.iter().map(|call| call.name.as_str());
        let mut texts =
            entry.reasoning().into_iter().chain([&*entry.text, &entry.appendix]).chain(names);
        ensure!(
            own == layout.texts_of(answer.entry).count()
                && texts.all(|text| holds(&layout.text[span.clone()], text)),
            "the template changes or moves the text of answer {number}, so it would not be trained \
             as it is written; {ADVICE}"
        );
    }
    Ok(())
}

/// A template may change white space, and may write a text as a JSON string.
fn holds(span: &str, text: &str) -> bool {
    let squeezed = |text: &str| String::from_iter(text.split_whitespace());
    span.contains(text.trim())
        || squeezed(span).contains(&squeezed(text))
        || span.contains(Value::from(text.trim()).to_string().trim_matches('"'))
}
