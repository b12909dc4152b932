//! Reasoning is trained once, after the prompt that the model gets in use.

use std::sync::Arc;

use trainer::text::{ChatRole, Conversation, Defaults, Kind, Message, Template, Tokenizer};

use super::*;

/// Its template keeps only the last answer's reasoning, and gives that answer a block in any case.
const QWEN3: &str = "typed-content-parts";
/// Its template removes all reasoning, and its prompt opens the block.
const R1: &str = "reasoning-stripped";
/// Its template reads the field alone.
const FIELD: &str = "reasoning-field";

fn thinking(reasoning: &str, answer: &str) -> Value {
    and(assistant(answer), json!({"reasoning_content": reasoning}))
}

#[test]
fn the_field_the_block_and_typed_parts_are_trained_once() {
    let asked = "<user\nIs 91 prime?>\n<assistant\n";
    assert_eq!(
        Case::new(FIELD).trained(""),
        [format!("{asked}⟦<think>\n7 times 13.\n</think>\n\nNo.>⟧\n")]
    );
    assert_eq!(
        Case::new(R1).trained(""),
        [format!("{asked}<think>\n⟦It is 7 times 13.\n</think>\n\nNo.>⟧\n")]
    );
    assert_eq!(
        Case::new(QWEN3).trained(""),
        [
            "<user\nWhat of Brest?>\n<assistant\n⟦<think>\nIt is a port.\n</think>\n\nIt is in France.>⟧\n"
        ]
    );
}

#[test]
fn every_spelling_gives_one_example_under_every_kind_of_template() {
    let records = [
        vec![thinking("R", "A")],
        vec![and(assistant("A"), json!({"thinking": "R"}))],
        vec![and(assistant("A"), json!({"reasoning": "R", "reasoning_content": null}))],
        vec![assistant("<think>\nR\n</think>\n\nA")],
        vec![thinking("R", "<think>R</think>A")],
        vec![thinking("<think>\nR\n</think>", "A")],
        vec![assistant(
            json!([{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]),
        )],
        vec![assistant("<think>\nR\n</think>\n\n"), assistant("A")],
    ];
    let records = records.map(|answer| chat([vec![user("Q")], answer].concat()));
    for name in [QWEN3, R1, FIELD, CHATML] {
        let opening = if name == R1 { "<think>\n⟦" } else { "⟦<think>\n" };
        let expected = format!("<user\nQ>\n<assistant\n{opening}R\n</think>\n\nA>⟧\n");
        assert_eq!(
            Case::new(name).with(&records).trained(""),
            vec![expected; records.len()],
            "{name}"
        );
    }
    let twice = chat([user("Q"), thinking("R", "<think>S</think>A")]);
    assert_has(&Case::new(QWEN3).with(&[twice]).refusal(""), &["line 1", "keep one"]);
}

#[test]
fn a_template_with_markers_of_its_own_gets_the_field() {
    let case = Case::of_template(
        "{% for m in messages %}<<{{ m.role }}\n{% if m.thinking %}[T]{{ m.thinking }}[/T]{% endif %}\
         {{ m.content }}>>{% endfor %}{{ '<<assistant\n' if add_generation_prompt }}",
    );
    case.with(
        &[thinking("R", "A"), assistant("<think>R</think>A")].map(|it| chat([user("Q"), it])),
    );
    assert_eq!(case.trained(""), ["<user\nQ><assistant\n⟦[T]R[/T]A>⟧"; 2]);
}

#[test]
fn a_template_that_takes_reasoning_as_a_part_gets_one() {
    let case = Case::of_template(
        "{% for m in messages %}<<{{ m.role }}\n{{ m.content if m.content is string }}\
         {% for p in m.content if p is mapping %}{{ '[T]' ~ p.thinking ~ '[/T]' if p.type == 'thinking' else p.text }}\
         {% endfor %}>>{% endfor %}{{ '<<assistant\n' if add_generation_prompt }}",
    );
    case.with(&[chat([user("Q"), thinking("R", "A")])]);
    assert_eq!(case.trained(""), ["<user\nQ><assistant\n⟦[T]R[/T]A>⟧"]);
}

#[test]
fn an_answer_that_mentions_the_tag_stays_whole() {
    let case = Case::new(QWEN3);
    case.with(&[chat([user("Q"), assistant("Write </think> there.")])]);
    assert_eq!(
        case.trained(""),
        ["<user\nQ>\n<assistant\n⟦<think>\n\n</think>\n\nWrite </think> there.>⟧\n"]
    );
}

#[test]
fn a_stray_closing_tag_is_no_second_reasoning() {
    let case = Case::new(QWEN3);
    case.with(&[chat([user("Q"), thinking("R", "A\n</think>\nB")])]);
    assert_eq!(
        case.trained(""),
        ["<user\nQ>\n<assistant\n⟦<think>\nR\n</think>\n\nA\n</think>\nB>⟧\n"]
    );
}

#[test]
fn earlier_reasoning_that_the_template_drops_gets_an_example_of_its_own() {
    let case = Case::new(QWEN3);
    let record =
        |first: &str| chat([user(first), thinking("R", "A"), user("V"), thinking("S", "B")]);
    let expected = [
        "<user\nU>\n<assistant\n⟦<think>\nR\n</think>\n\nA>⟧\n",
        "<user\nU>\n<assistant\nA>\n<user\nV>\n<assistant\n⟦<think>\nS\n</think>\n\nB>⟧\n",
    ];
    case.with(&[record("U")]);
    assert_eq!(case.trained(""), expected);
    assert_has(&case.said(""), &["1 read = 1 trained", "examples of their own", "2 examples"]);
    assert_eq!(case.trained("--mask_history"), expected[1..]);
    // A template that keeps it needs no second example.
    assert_eq!(Case::new(FIELD).with(&[record("U")]).trained("").len(), 1);

    // A record is held out with all of its examples.
    case.with(&["U", "W", "X", "Y", "Z"].map(record));
    assert_has(&case.said("--val_size 2"), &["5 read = 3 trained + 2 held out", "4 examples"]);
    let trained = case.trained("--val_size 2");
    assert!(trained.len() == 6 && trained.chunks(2).all(|both| both[0][..8] == both[1][..8]));
}

#[test]
fn an_answer_that_never_closes_its_block_is_skipped() {
    let open = || assistant("<think>\nR and");
    let records = [
        chat([user("Q"), assistant("A")]),
        chat([user("Q"), open()]),
        chat([user("Q"), open(), user("V"), assistant("B")]),
        chat([user("Q"), thinking("R", "<think>A")]),
    ];
    let pair = |rejected| json!({"prompt": "Q", "chosen": assistant("A"), "rejected": rejected});
    let reason = "line 2: an answer opens <think> and never closes it";
    for name in [QWEN3, R1, FIELD, CHATML] {
        let case = Case::new(name);
        assert_has(&case.with(&records).refusal(""), &["3 of 4", reason]);
        case.with(&[pair(assistant("B")), pair(open())]);
        assert_has(&case.refusal("--task_type dpo"), &["1 of 2", reason]);
    }
}

/// Rounds of several lengths, with reasoning in each answer.
fn rounds(count: usize) -> Vec<Value> {
    let round = |at: usize| {
        [user(format!("Q{at}")), thinking(&"R".repeat(1 + at % 7), &"A".repeat(1 + at % 5))]
    };
    (0..count).flat_map(round).collect()
}

#[test]
fn each_split_is_the_example_of_the_conversation_that_ends_there() {
    let messages = [vec![json!({"role": "system", "content": "S"})], rounds(12)].concat();
    let prefixes = Vec::from_iter((1..=12).map(|count| chat(messages[..1 + 2 * count].to_vec())));
    for name in [QWEN3, R1] {
        for length in [60, 110, 170] {
            let (case, flags) = (Case::new(name), format!("--max_seq_length {length}"));
            let expected = case.with(&prefixes).trained(&format!("{flags} --mask_history"));
            assert_eq!(case.with(&prefixes[11..]).trained(&flags), expected, "{name} {length}");
        }
    }
}

#[test]
fn a_long_conversation_is_not_rendered_whole_for_each_split() {
    let case = Case::new(R1);
    let settings = fs::read(case.path("model/tokenizer_config.json")).unwrap();
    let settings: Value = serde_json::from_slice(&settings).unwrap();
    let guard =
        "{{ raise_exception('too long') if 40 < messages | length and messages | length < 399 }}";
    let source = format!("{guard}{}", settings["chat_template"].as_str().unwrap());
    case.write("model/chat_template.jinja", &source).with(&[chat(rounds(200))]);
    assert_has(&case.said("--max_seq_length 100"), &["200 examples"]);
}

#[test]
fn tags_that_a_message_switches_on_belong_to_the_prompt() {
    let case = Case::of_template(
        "{% for m in messages %}<<{{ m.role }}\n{{ m.content }}>>{% endfor %}\
         {% if add_generation_prompt %}<<assistant\n\
         {{ '<think></think>' if enable_thinking is false or '!' in messages[0].content }}{% endif %}",
    );
    case.with(&["Q", "Q!"].map(|question| chat([user(question), assistant("A")])));
    assert_eq!(
        case.trained(""),
        ["<user\nQ><assistant\n⟦A>⟧", "<user\nQ!><assistant\n<think></think>⟦A>⟧"]
    );
}

#[test]
fn a_pair_may_differ_in_its_reasoning_alone() {
    let pair =
        json!({"prompt": "Q", "chosen": thinking("R", "A"), "rejected": "<think>S</think>A"});
    let side = |reasoning| format!("<user\nQ>\n<assistant\n<think>\n⟦{reasoning}\n</think>\n\nA>⟧");
    assert_eq!(Case::new(R1).with(&[pair]).trained("--task_type dpo"), ["R", "S"].map(side));
}

#[test]
fn without_thinking_the_empty_block_belongs_to_the_prompt() {
    let expected = "<user\nQ>\n<assistant\n<think>\n\n</think>\n\n⟦A>⟧\n";
    let plain = chat([user("Q"), assistant("A")]);
    for (name, template) in [(QWEN3, ""), (R1, ""), (FIELD, ""), (CHATML, "--template qwen3")] {
        let case = Case::new(name);
        case.with(&[plain.clone(), chat([user("Q"), thinking("R", "A")])]);
        let flags = format!("{template} --enable_thinking false");
        assert_eq!(case.trained(&flags), [expected; 2], "{name}");
        assert_has(&case.said(&flags), &["data.jsonl: line 2", "the reasoning is left out"]);
    }
    let own = and(plain.clone(), json!({"chat_template_kwargs": {"enable_thinking": false}}));
    assert_eq!(
        Case::new(QWEN3).with(&[own, plain]).trained(""),
        [expected, "<user\nQ>\n<assistant\n⟦<think>\n\n</think>\n\nA>⟧\n"]
    );
}

#[test]
fn reasoning_under_a_template_that_is_off_by_default_needs_the_key() {
    let case = Case::of_template(
        "{% for m in messages %}<<{{ m.role }}\n{{ m.content }}>>{% endfor %}\
         {% if add_generation_prompt %}<<assistant\n{{ '' if enable_thinking else '<think></think>' }}{% endif %}",
    );
    case.with(&[chat([user("Q"), thinking("R", "A")])]);
    assert_has(&case.refusal(""), &["line 1", "`enable_thinking` to true"]);
    assert_eq!(
        case.trained("--enable_thinking"),
        ["<user\nQ><assistant\n⟦<think>\nR\n</think>\n\nA>⟧"]
    );
}

#[test]
fn chat_and_other_programs_ask_with_the_tokens_that_training_saw() {
    let ask = |text: &str| Message::new(ChatRole::User, text);
    for name in [QWEN3, R1, FIELD, CHATML] {
        for enable_thinking in [None, Some(true), Some(false)] {
            let case = Case::new(name);
            let load = || Arc::new(Tokenizer::load(&case.path("model")).unwrap().unwrap());
            let defaults = Defaults { enable_thinking, ..Defaults::default() };
            let template = Template::choose(None, load()).unwrap().with(defaults);
            template.save(&case.path("model")).unwrap();
            let saved = Template::of_adapter(&case.path("model"), None, load()).unwrap();
            // Another program reads the Jinja alone.
            let file = case.path("model/chat_template.jinja");
            fs::remove_file(case.path("model/template.json")).unwrap();
            let theirs = Template::choose(file.to_str(), load()).unwrap();

            let (mut record, mut history) = (Vec::new(), Vec::new());
            for (question, reasoning) in [("U", Some("R")), ("V", None), ("W", Some("S"))] {
                let reasoning =
                    reasoning.filter(|_| enable_thinking != Some(false)).map(str::to_owned);
                record.extend([
                    ask(question),
                    Message { reasoning, ..Message::new(ChatRole::Assistant, "A") },
                ]);
                history.push(ask(question));
                let encoded = template.encode(&record.clone().into()).unwrap();
                let last = encoded.pieces.iter().filter(|it| it.turn == record.len() / 2 - 1);
                let last = Vec::from_iter(last.filter(|piece| piece.kind.is_trained()));
                let (given, stop) = (last[0].tokens.start, last[last.len() - 1]);
                assert!(matches!(stop.kind, Kind::Stop { .. }));

                let asked = Conversation::from(record[..record.len() - 1].to_vec());
                let text = |ids: &[u32]| template.tokenizer().decode(ids).unwrap();
                for template in [&template, &saved, &theirs] {
                    let prompt = template.encode_prompt(&asked).unwrap();
                    assert_eq!(
                        text(&prompt),
                        text(&encoded.ids[..given]),
                        "{name} {enable_thinking:?}"
                    );
                    assert_eq!(prompt[prompt.len() - 8..], encoded.ids[given - 8..given]);
                }
                // Chat has only the tokens that the model wrote.
                let prompt = saved.encode_prompt(&history.clone().into()).unwrap();
                assert_eq!(
                    text(&prompt),
                    text(&encoded.ids[..given]),
                    "{name} {enable_thinking:?}"
                );
                history.push(saved.answer(&encoded.ids[given..stop.tokens.start]).unwrap());
            }
        }
    }
}

#[test]
fn a_run_predicts_each_record_once_and_chat_answers_as_it_did() {
    let (case, base) = (Case::new(R1), crate::model::support::with_tokenizer("qwen3").unwrap());
    fs::copy(case.path("model/tokenizer_config.json"), base.path().join("tokenizer_config.json"))
        .unwrap();
    let _ = fs::remove_file(base.path().join("chat_template.jinja"));
    case.with(&[
        chat([user("Q"), assistant("A")]),
        chat([user("U"), assistant("A"), user("V"), assistant("B")]),
    ]);
    let run = |words: &str| {
        let output = trainer(case.0.path()).args(words.split_whitespace()).output().unwrap();
        printed(&output, 0);
        String::from_utf8(output.stdout).unwrap()
    };
    run(&format!(
        "--model_name_or_path {} --train_file data.jsonl --test_file data.jsonl --output_dir out \
         --enable_thinking false --max_steps 1 --lora_rank 2 --device cpu --bf16 false --do_predict \
         --predict_with_generate --max_new_tokens 6",
        base.path().display()
    ));
    let lines = fs::read_to_string(case.path("out/generated_predictions.jsonl")).unwrap();
    let lines =
        Vec::from_iter(lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!(Vec::from_iter(lines.iter().map(|line| &line["label"])), ["A", "B"]);
    assert!(lines[0]["prompt"].as_str().unwrap().ends_with("<think>\n\n</think>"), "{lines:?}");
    let ask = |flags| {
        run(&format!("chat --adapter out --prompt Q --max-new-tokens 6 --dtype float32 {flags}"))
    };
    assert_eq!(ask("").trim_end(), lines[0]["predict"]);
    assert_ne!(ask("--enable-thinking"), ask(""));
}
