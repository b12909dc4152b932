//! Recognises a record's shape from its fields, and checks it.

mod field;
mod layout;
mod messages;

use anyhow::{Result, anyhow, bail};
use serde_json::Value;

use super::records::Skip;
use crate::args::Objective;
use crate::model::NO_LABEL;
use crate::text::Role;
use field::Field;
pub use layout::Layout;
pub use messages::Turn;

#[derive(Debug, PartialEq)]
pub enum Record {
    Dialogue(Dialogue),
    /// `rejected` takes the place of the last turn of `chosen`.
    Pair {
        chosen: Dialogue,
        rejected: Turn,
    },
    Document(String),
    Tokens {
        ids: Vec<u32>,
        labels: Vec<i32>,
    },
    TokenPair {
        prompt: Vec<u32>,
        chosen: Vec<u32>,
        rejected: Vec<u32>,
    },
    Skipped(Skip),
}

/// It has a prompt, and ends with an answer that is trained.
#[derive(Clone, Debug, PartialEq)]
pub struct Dialogue {
    pub turns: Vec<Turn>,
    pub tools: Vec<Value>,
}

/// What a record's fields make it, whatever the task.
#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Tokens,
    TokenPair,
    Pair,
    Messages,
    Instruction,
    Document,
}

pub struct Recogniser<'a> {
    pub layout: &'a Layout,
    pub objective: Objective,
    pub vocab_size: usize,
}

impl Recogniser<'_> {
    pub fn recognise(&self, value: &Value) -> Result<Record> {
        let record = Field::record(value);
        let media = record.filled(&["images", "videos", "audios"]);
        if let Some(media) =
            media.filter(|media| media.value.as_array().is_none_or(|all| !all.is_empty()))
        {
            return Err(media.error("only text can be trained; leave these records out"));
        }
        match self.shape(record)? {
            Shape::Tokens => self.tokens(record),
            Shape::TokenPair => Ok(Record::TokenPair {
                prompt: self.ids(record.required(&["prompt_ids"])?)?,
                chosen: self.ids(record.required(&["chosen_ids"])?)?,
                rejected: self.ids(record.required(&["rejected_ids"])?)?,
            }),
            Shape::Pair => self.pair(record),
            Shape::Messages => {
                let turns = messages::list(record.required(&self.layout.messages)?, self.layout)?;
                Ok(self.dialogue(record, turns)?.map_or_else(Record::Skipped, Record::Dialogue))
            }
            Shape::Instruction => {
                let mut turns = self.prompt(record)?;
                let answer = self.answer(record.required(&self.layout.response)?)?;
                turns.extend(answer);
                Ok(self.dialogue(record, turns)?.map_or_else(Record::Skipped, Record::Dialogue))
            }
            Shape::Document => Ok(match record.required(&self.layout.text)? {
                text if text.is_blank() => Record::Skipped(Skip::NoText),
                text => Record::Document(text.text()?),
            }),
        }
    }

    /// The record's shape, if it suits the task.
    fn shape(&self, record: Field) -> Result<Shape> {
        let layout = self.layout;
        let has = |names: &[String]| record.filled(names).is_some();
        let holds = |names: &[String]| record.present(names).is_some();
        let text_first = self.objective == Objective::Pretrain;
        let pair_first = matches!(self.objective, Objective::Dpo { .. });
        // Blank fields count only where no shape is filled in, and then make a record to skip.
        let candidates = [
            (Shape::Tokens, record.filled(&["input_ids"]).is_some()),
            (Shape::TokenPair, record.filled(&["prompt_ids", "chosen_ids"]).is_some()),
            (Shape::Document, text_first && holds(&layout.text)),
            (Shape::Pair, pair_first && (holds(&layout.chosen) || holds(&layout.rejected))),
            (Shape::Pair, has(&layout.chosen) && has(&layout.rejected)),
            (Shape::Messages, has(&layout.messages)),
            (Shape::Instruction, holds(&layout.prompt) && holds(&layout.response)),
            (Shape::Document, has(&layout.text)),
            (Shape::Messages, holds(&layout.messages)),
        ];
        let Some((shape, _)) = candidates.into_iter().find(|&(_, fits)| fits) else {
            return Err(self.unrecognised(record));
        };
        let (what, task, suits) = match shape {
            Shape::Tokens => ("one pre-tokenised sequence", "sft", !pair_first),
            Shape::TokenPair | Shape::Pair => ("a preference pair", "dpo", pair_first),
            Shape::Messages | Shape::Instruction => {
                ("a conversation", "sft", self.objective == Objective::Sft)
            }
            Shape::Document => ("plain text", "pretrain", text_first),
        };
        if !suits {
            let (now, needs) = match self.objective {
                Objective::Sft => ("sft", "prompts with answers"),
                Objective::Pretrain => ("pretrain", "a \"text\" field"),
                Objective::Dpo { .. } => ("dpo", "\"chosen\" and \"rejected\" fields"),
            };
            let stage = if task == "pretrain" { "pt" } else { task };
            bail!(
                "the record is {what}, but the task is {now}, which needs {needs}; set `task_type` \
                 to {task} (or `stage` to {stage})"
            );
        }
        Ok(shape)
    }

    fn unrecognised(&self, record: Field) -> anyhow::Error {
        let layout = self.layout;
        let (missing, cure) = match self.objective {
            Objective::Dpo { .. } => (&layout.chosen, "a pair needs \"chosen\" and \"rejected\""),
            Objective::Pretrain => {
                (&layout.text, "name the field of the text with `prompt_column`")
            }
            Objective::Sft if record.present(&layout.prompt).is_some() => {
                (&layout.response, "name the field of the answer with `response_column`")
            }
            Objective::Sft => (
                &layout.prompt,
                "give the record \"messages\", or name its fields with `prompt_column` and \
                 `response_column`",
            ),
        };
        anyhow!("{}; {cure}", record.missing(missing))
    }

    /// The history and the question, from their own fields.
    fn prompt(&self, record: Field) -> Result<Vec<Turn>> {
        let layout = self.layout;
        let history = record.filled(&layout.history).map(|field| messages::history(field, layout));
        let mut turns = history.transpose()?.unwrap_or_default();
        let prompt = record.required(&layout.prompt)?;
        if prompt.value.is_array() {
            turns.extend(messages::list(prompt, layout)?);
            return Ok(turns);
        }
        let mut question = Turn::new(Role::User, prompt.text()?);
        question.message.input =
            record.filled(&layout.query).map(|input| input.text()).transpose()?;
        if question.is_blank() {
            question.message.content = question.message.input.take().unwrap_or_default();
        }
        turns.push(question);
        Ok(turns)
    }

    /// Text, one message, or a list of messages.
    fn answer(&self, field: Field) -> Result<Vec<Turn>> {
        let is_message = |value: &Value| Field::record(value).present(&self.layout.role).is_some();
        match field.value {
            Value::Array(items) if items.iter().all(is_message) => {
                messages::list(field, self.layout)
            }
            message if is_message(message) => messages::entry(field, self.layout),
            _ => Ok(vec![Turn::new(Role::Assistant, field.text()?)]),
        }
    }

    /// Adds the system message and tools, and drops what follows the last trained answer.
    fn dialogue(&self, record: Field, mut turns: Vec<Turn>) -> Result<Result<Dialogue, Skip>> {
        let system = record.filled(&self.layout.system).map(|field| field.text()).transpose()?;
        let tool = |tool: Field| match tool.value {
            Value::Object(_) => Ok(tool.value.clone()),
            _ => Err(tool.expected("an object that describes a tool")),
        };
        let tools = record.filled(&self.layout.tools).map(|field| field.items(tool)).transpose()?;

        let Some(last) = turns.iter().rposition(Turn::is_trained) else {
            return Ok(Err(Skip::NoAnswer));
        };
        turns.truncate(last + 1);
        if !turns.iter().any(|turn| turn.message.role == Role::User && !turn.is_blank()) {
            return Ok(Err(Skip::NoPrompt));
        }
        turns.retain(|turn| turn.message.role != Role::System || !turn.is_blank());
        if turns[0].message.role != Role::System
            && let Some(system) = system
        {
            turns.insert(0, Turn::new(Role::System, system));
        }
        Ok(Ok(Dialogue { turns, tools: tools.unwrap_or_default() }))
    }

    fn pair(&self, record: Field) -> Result<Record> {
        let chosen = self.answer(record.required(&self.layout.chosen)?)?;
        let rejected = self.answer(record.required(&self.layout.rejected)?)?;
        let whole = |answer: &[Turn]| -> Result<Vec<Turn>> {
            if answer.iter().any(|turn| turn.message.role == Role::User) {
                return Ok(answer.to_vec());
            }
            let mut turns = match record.filled(&self.layout.messages) {
                Some(messages) => messages::list(messages, self.layout)?,
                None => self.prompt(record)?,
            };
            // Some sets repeat the chosen answer at the end of the shared messages.
            turns.pop_if(|turn| Some(&*turn) == chosen.last());
            Ok([&turns, answer].concat())
        };
        let (chosen, mut rejected) = (whole(&chosen)?, whole(&rejected)?);
        let answered = |turns: &[Turn]| turns.last().is_some_and(Turn::is_trained);
        if !answered(&chosen) || !answered(&rejected) {
            return Ok(Record::Skipped(Skip::NoAnswer));
        }
        let last = rejected.remove(rejected.len() - 1);
        if chosen[..chosen.len() - 1] != rejected {
            return Ok(Record::Skipped(Skip::DifferentPrompts));
        }
        let pair = |chosen| Record::Pair { chosen, rejected: last };
        Ok(self.dialogue(record, chosen)?.map_or_else(Record::Skipped, pair))
    }

    fn tokens(&self, record: Field) -> Result<Record> {
        let mut ids = self.ids(record.required(&["input_ids"])?)?;
        let as_long = |field: Field, length: usize| match ids.len() {
            expected if expected == length => Ok(()),
            expected => {
                Err(field.error(format!("it has {length} items but input_ids has {expected}")))
            }
        };
        let mut labels =
            if self.objective == Objective::Pretrain && record.filled(&["labels"]).is_none() {
                bytemuck::cast_slice(&ids).to_vec()
            } else {
                let field = record.required(&["labels"])?;
                let labels = field.items(|label| match label.whole_number()? {
                    none if none == i64::from(NO_LABEL) => Ok(NO_LABEL),
                    _ => Ok(self.id(label, ", or -100 for no loss,")? as i32),
                })?;
                as_long(field, labels.len())?;
                labels
            };
        // Padding would be attended to, since no mask reaches the model.
        if let Some(field) = record.filled(&["attention_mask"]) {
            let mask = field.items(|bit| Ok(bit.whole_number()? != 0))?;
            as_long(field, mask.len())?;
            let kept = ids.iter().zip(&labels).zip(mask).filter(|&(_, kept)| kept);
            (ids, labels) = kept.map(|((&id, &label), _)| (id, label)).unzip();
        }
        Ok(Record::Tokens { ids, labels })
    }

    fn ids(&self, field: Field) -> Result<Vec<u32>> {
        field.items(|id| self.id(id, ""))
    }

    fn id(&self, field: Field, alternative: &str) -> Result<u32> {
        let id = u32::try_from(field.whole_number()?).ok();
        id.filter(|&id| (id as usize) < self.vocab_size).ok_or_else(|| {
            let size = self.vocab_size;
            field.expected(format!("an id within the model's vocabulary of {size}{alternative}"))
        })
    }
}
