//! Preference pairs, in the spellings of TRL, LLaMA-Factory, ms-swift and OpenAI.

use anyhow::Result;
use serde_json::Value;

use super::field::Field;
use super::turn::{Turn, joined};
use super::{Recogniser, Record, SkipReason, messages};
use crate::text::ChatRole;

impl Recogniser<'_> {
    /// The two answers in one list, as LLaMA-Factory once had them.
    pub(super) fn is_ranked(&self, record: Field) -> bool {
        let answers = record.filled(&self.layout.response).map(|field| field.nested());
        let answers = answers.as_deref().and_then(Value::as_array);
        answers.is_some_and(|answers| answers.len() == 2 && answers.iter().all(Value::is_string))
    }

    pub(super) fn pair(&self, record: Field) -> Result<Record> {
        let layout = self.layout;
        let listed = record.filled(&layout.messages);
        let (chosen, rejected) =
            if self.is_ranked(record) && record.filled(&layout.rejected).is_none() {
                let mut answers = record.required(&layout.response)?.items(|it| self.answer(it))?;
                (answers.remove(0), answers.remove(0))
            } else {
                let rejected = record.required(&layout.rejected)?;
                // ms-swift adds the rejected answer to a record that is complete without it.
                let chosen =
                    record.filled(&layout.chosen).or(listed).or(record.filled(&layout.response));
                let chosen = chosen.map_or_else(|| record.required(&layout.chosen), Ok)?;
                let is_list = listed.is_some_and(|listed| std::ptr::eq(listed.value, chosen.value));
                let chosen =
                    if is_list { messages::list(chosen, layout)? } else { self.answer(chosen)? };
                (chosen, self.answer(rejected)?)
            };
        let is_whole =
            |answer: &[Turn]| answer.iter().any(|turn| turn.message.role == ChatRole::User);
        if !is_whole(&chosen) && !is_whole(&rejected) {
            if let Some(pair) = self.rendered(record, &[&chosen, &rejected])? {
                return Ok(pair);
            }
            let text = |names| record.filled(names).and_then(|field| field.value.as_str());
            if let Some(texts) = text(&layout.chosen).zip(text(&layout.rejected))
                && chosen.first().is_some_and(|turn| turn.message.content == texts.0)
                && let Some(pair) = self.implicit(record, texts.into())?
            {
                return Ok(pair);
            }
        }
        let whole = |answer: &[Turn]| -> Result<Vec<Turn>> {
            if is_whole(answer) {
                return Ok(joined(answer.to_vec()));
            }
            let wrapped = record.filled(&["input"]).filter(|input| input.value.is_object());
            let mut turns =
                match listed.or(wrapped.as_ref().and_then(|it| it.filled(&layout.messages))) {
                    Some(messages) => joined(messages::list(messages, layout)?),
                    None if is_whole(&chosen) && record.filled(&layout.prompt).is_none() => {
                        joined(chosen.clone())
                    }
                    None => joined(self.prompt(record)?),
                };
            // Some sets repeat the chosen answer at the end of the shared messages.
            let last = joined(chosen.clone()).pop().map(|turn| turn.message);
            turns.pop_if(|turn| Some(&turn.message) == last.as_ref());
            Ok([turns, joined(answer.to_vec())].concat())
        };
        let (chosen, mut rejected) = (whole(&chosen)?, whole(&rejected)?);
        let answered = |turns: &[Turn]| turns.last().is_some_and(Turn::is_trained);
        if !answered(&chosen) || !answered(&rejected) {
            return Ok(Record::Skipped(SkipReason::NoAnswer));
        }
        let last = Box::new(rejected.remove(rejected.len() - 1));
        let shared = chosen[..chosen.len() - 1].iter().map(|turn| &turn.message);
        if !shared.eq(rejected.iter().map(|turn| &turn.message)) {
            return Ok(Record::Skipped(SkipReason::DifferentPrompts));
        }
        let pair = |chosen| Record::Pair { chosen, rejected: last };
        Ok(self.dialogue(record, chosen)?.map_or_else(Record::Skipped, pair))
    }
}
