//! Learns a template's habits by rendering a few small conversations.

use anyhow::{Context, Result};
use serde_json::json;

use super::messages::Support;
use super::{Template, marks};
use crate::text::{Conversation, Kind, Message, Role};

const TOOL: &str = "probe_tool";
const GLM_RESULT: &str = "<|observation|>";

fn dialogue(roles: &[Role]) -> Conversation {
    let message = |(index, &role): (usize, &Role)| match role {
        Role::FunctionCall => {
            Message::new(role, json!({"name": TOOL, "arguments": {}}).to_string())
        }
        _ => Message::new(role, format!("message {index}")),
    };
    roles.iter().enumerate().map(message).collect::<Vec<_>>().into()
}

fn common_start<'a>(a: &'a str, b: &str) -> &'a str {
    let length = a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count();
    &a[..a.floor_char_boundary(length)]
}

impl Template {
    fn rendered(&self, sample: &Conversation) -> Result<String> {
        Ok(self.layout(&self.support.entries(sample)?, sample, false, |_| false)?.text)
    }

    /// What is rendered between the text of `message` and the next text, or the end.
    fn frame_after(&self, message: usize, sample: &Conversation, prompt: bool) -> Result<String> {
        let layout = self.layout(&self.support.entries(sample)?, sample, prompt, |_| true)?;
        let mut texts = layout.texts.iter().skip_while(|text| text.message != message);
        let start = texts.next().context("it leaves out a message")?.end;
        let end = texts.next().map_or(layout.text.len(), |next| next.start.unwrap_or(next.end));
        Ok(layout.text[start..end].to_owned())
    }

    /// Finds how the model's own template opens and closes an answer.
    pub(super) fn learn_own_frame(&mut self) -> Result<()> {
        let question = dialogue(&[Role::User]);
        let pair = dialogue(&[Role::User, Role::Assistant]);
        let followed = dialogue(&[Role::User, Role::Assistant, Role::User]);
        let prompt = self.frame_after(0, &question, true)?;
        let lead = common_start(&prompt, &self.frame_after(0, &pair, false)?);
        let lead = common_start(lead, &self.frame_after(0, &followed, false)?);
        let closes_question = common_start(lead, &self.frame_after(0, &question, false)?).len();
        let header = if closes_question < lead.len() { &lead[closes_question..] } else { lead };
        self.answers.header = Some(header.to_owned());
        self.answers.prefilled = prompt[lead.len()..].to_owned();

        let between = self.frame_after(1, &followed, false)?;
        let added = self.tokenizer.added_tokens();
        let tokens = marks::reserved(added.to_vec())?;
        if let Some((_, stop)) = tokens.find_in(&between).next() {
            self.answers.closing = (stop.id, stop.content.clone());
            // Whatever ends an answer is the template's alone, even if it was added as ordinary.
            let reserved = added.iter().filter(|token| token.special || token.id == stop.id);
            self.reserved = marks::reserved(reserved.cloned().collect())?;
        }
        Ok(())
    }

    /// Mistral's own template shows the system message only while a question comes last, so it would
    /// be in every prompt and in no training example.
    pub(super) fn learn_system(&mut self) {
        use Role::{Assistant, FunctionCall, Observation, System, User};

        let loses_it = |roles: &[Role]| {
            self.rendered(&dialogue(roles)).is_ok_and(|text| !text.contains("message 0"))
        };
        if loses_it(&[System, User, Assistant])
            || loses_it(&[System, User, FunctionCall, Observation, Assistant])
        {
            self.support.system = false;
            self.notes.push(
                "The template leaves the system message out of a finished conversation, so that \
                 text is put before the last question."
                    .into(),
            );
        }
    }

    /// Finds what the template has a form for, and the tokens that end its answers.
    pub(super) fn learn_tools_and_stops(&mut self) -> Result<()> {
        use Role::{Assistant, FunctionCall, Observation, User};

        let mut offered = dialogue(&[User, Assistant]);
        let parameters = json!({"type": "object", "properties": {}, "required": []});
        offered.tools = vec![json!({"name": TOOL, "description": "", "parameters": parameters})];
        self.adopt_if_shown(Support { definitions: true, ..self.support }, &offered, TOOL);

        let mut called = dialogue(&[User, FunctionCall]);
        self.adopt_if_shown(Support { calls: true, remarks: false, ..self.support }, &called, TOOL);
        called.messages[1].remark = Some("message 1".into());
        self.adopt_if_shown(Support { remarks: true, ..self.support }, &called, "message 1");

        let answered = dialogue(&[User, FunctionCall, Observation, Assistant]);
        self.adopt_if_shown(
            Support { result_role: "tool", ..self.support },
            &answered,
            "message 2",
        );
        // GLM's templates turn any role into `<|role|>`, and `<|tool|>` is no token of theirs.
        if self.tokenizer.id_of(GLM_RESULT).is_some() {
            let support = Support { result_role: "observation", ..self.support };
            self.adopt_if_shown(support, &answered, GLM_RESULT);
        }

        let mut stops = Vec::new();
        for sample in [dialogue(&[User, Assistant, User, Assistant]), answered] {
            for piece in self.encode(&sample)?.pieces.iter().rev() {
                if let Kind::Stop { label } = piece.kind {
                    stops.push(label);
                }
            }
        }
        stops.append(&mut self.answers.stops);
        for stop in stops {
            if !self.answers.stops.contains(&stop) {
                self.answers.stops.push(stop);
            }
        }
        Ok(())
    }

    /// Keeps `support` if with it `sample` is rendered, and `needle` is not lost on the way.
    fn adopt_if_shown(&mut self, support: Support, sample: &Conversation, needle: &str) {
        let before = std::mem::replace(&mut self.support, support);
        if !self.rendered(sample).is_ok_and(|text| text.contains(needle)) {
            self.support = before;
        }
    }
}
