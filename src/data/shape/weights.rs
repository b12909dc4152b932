//! The labels and weights with which a whole record is kept out of the loss.

use anyhow::Result;

use super::field::{Field, is_among};
use super::turn::Turn;
use super::{Recogniser, Shape, messages};

const WEIGHTS: [&str; 5] = ["weight", "sample_weight", "loss_weight", "loss_scale", "loss_mask"];
const SWITCHES: [&str; 2] = ["train", "trainable"];

impl Recogniser<'_> {
    /// Whether a weight or a switch of the record says that it is not to be learnt.
    pub(super) fn has_zero_weight(&self, record: Field, shape: Shape) -> Result<bool> {
        let is_off = |field: Field| field.boolean() == Some(false);
        if self.unread(&record, &WEIGHTS).chain(self.unread(&record, &SWITCHES)).any(is_off) {
            return Ok(true);
        }
        for field in self.unread(&record, &WEIGHTS) {
            if is_list(field) && !matches!(shape, Shape::Messages | Shape::Tokens) {
                return Err(field.error("a list of flags needs \"messages\", with one for each"));
            }
            let weight = field.text().ok().and_then(|text| text.trim().parse::<f64>().ok());
            if weight.is_some_and(|weight| weight != 1.0)
                && matches!(shape, Shape::Messages | Shape::Instruction | Shape::Pair)
                && !self.layout.names_answer()
            {
                let advice = self.overruling(record, shape);
                return Err(field.error(format_args!(
                    "a record is trained or not, so its weight is 0 or 1; if this is no weight, {advice}"
                )));
            }
        }
        Ok(false)
    }

    /// The record's messages, with its per-message loss mask applied.
    pub(super) fn masked_messages(&self, record: Field) -> Result<Vec<Turn>> {
        let listed = record.required(&self.layout.messages)?;
        let mut entries = listed.items(|item| messages::entry(item, self.layout))?;
        for mask in self.unread(&record, &WEIGHTS).filter(|&field| is_list(field)) {
            let flags =
                mask.items(|it| it.boolean().ok_or_else(|| it.expected("0, 1, true or false")))?;
            if flags.len() != entries.len() {
                return Err(mask.error(format_args!(
                    "it has {} flags for {} messages; give one for each message",
                    flags.len(),
                    entries.len()
                )));
            }
            let masked = entries.iter_mut().zip(flags).filter(|&(_, trained)| !trained);
            masked.flat_map(|(turns, _)| turns).for_each(|turn| turn.set_loss(false));
        }
        Ok(entries.into_iter().flatten().collect())
    }

    /// KTO's data holds answers to avoid, in the spelling of LLaMA-Factory, TRL or ms-swift. In any
    /// other shape, a `label` may as well be a class.
    pub(super) fn is_undesirable(
        &self,
        record: Field,
        shape: Shape,
        turns: &[Turn],
    ) -> Result<bool> {
        if let Some(tag) = record.filled(&["kto_tag"]) {
            return Ok(!tag.boolean().ok_or_else(|| tag.expected("true or false"))?);
        }
        let label = self.unread(&record, &["label"]).find(|label| label.boolean() == Some(false));
        let Some(label) = label else { return Ok(false) };
        let answer = turns.last().map_or("", |turn| &turn.message.content);
        let is_kto = shape == Shape::Messages || record.present(&["completion"]).is_some();
        let is_spelled = is_among(answer.trim().trim_end_matches('.'), "0 false no");
        if is_kto && is_among(&label.text()?, "false") {
            Ok(true)
        } else if is_spelled || self.layout.names_answer() {
            Ok(false)
        } else {
            Err(label.error(format_args!(
                "it may be a class, or mark the answer as one to avoid; for a mark, rename it to \
                 \"kto_tag\"; for a class, {}",
                self.overruling(record, shape)
            )))
        }
    }

    /// The fields of these names that are not the record's prompt or answer.
    fn unread<'r>(&self, record: &'r Field, names: &[&str]) -> impl Iterator<Item = Field<'r>> {
        let fields = names.iter().filter_map(|name| record.filled(&[name]));
        fields.filter(|&field| !self.is_column(*record, field))
    }
}

fn is_list(field: Field) -> bool {
    field.nested().as_array().is_some_and(|items| !items.is_empty())
}
