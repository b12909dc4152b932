//! The ids and labels of each shape of record, and the faults that are named.

use super::*;

const ONE_ROUND: &str = "<user\nQ>\n<assistant\n[A>]\n";
const TWO_ROUNDS: &str = "<system\nS>\n<user\nQ>\n<assistant\n[A>]\n<user\nR>\n<assistant\n[B>]\n";

#[test]
fn every_spelling_of_a_conversation_gives_the_same_example() {
    let share_gpt = |from: &str, value: &str| json!({"from": from, "value": value});
    let rounds = turns(&["Q", "A", "R", "B"]);
    for record in [
        json!({"system": "S", "messages": rounds}),
        json!({"system": "S", "message": rounds, "conversations": null}),
        json!({"System ": "S", "Conversations": rounds.to_string()}),
        json!({"system": "S", "messages": turns(&["Q", "A", "R", "B", "unanswered"])}),
        json!({"system": "S", "conversation": [
            {"human": "Q", "assistant": "A"}, {"human": "R", "assistant": "B"},
        ]}),
        json!({"system": "loses to the message", "conversations": [
            share_gpt("SYSTEM", "S"), share_gpt("Human", "Q"), share_gpt("GPT", "A"),
            share_gpt("human", "R"), share_gpt("gpt", "B"),
        ]}),
        json!({"system": "S", "history": [["Q", "A"]], "instruction": "R", "input": null, "output": "B"}),
        json!({"system": "S", "history": [["Q", "A"]], "prompt": "R", "response": "B"}),
    ] {
        assert_eq!(trained(record.clone(), ""), [chat(TWO_ROUNDS)], "{record}");
    }
    assert_eq!(trained(json!({"messages": rounds}), "--default_system S"), [chat(TWO_ROUNDS)]);
}

#[test]
fn instructions_take_their_input_and_numbers_are_text() {
    let sum = json!({"instruction": "Add", "input": "4 38", "output": 42, "text": "unused"});
    assert_eq!(trained(sum, ""), [chat("<user\nAdd\n4 38>\n<assistant\n[42>]\n")]);
    assert_eq!(
        trained(json!({"instruction": "", "input": "Q", "output": "A"}), ""),
        [chat(ONE_ROUND)]
    );
    assert_eq!(trained(json!({"content": "Q", "summary": "A"}), ""), [chat(ONE_ROUND)]);
}

#[test]
fn named_columns_replace_recognition() {
    let record =
        json!({"x": "R", "y": "B", "past": [["Q", "A"]], "input": "unused", "system": "S"});
    let named = "--prompt_column x --response_column y";
    assert_eq!(
        trained(record.clone(), &format!("{named} --history_column past")),
        [chat(TWO_ROUNDS)]
    );
    let pair = json!({"prompt": "Q", "chosen": "A", "rejected": "B"});
    assert_eq!(trained(pair, "--response_column chosen"), [chat(ONE_ROUND)]);
    let prefixed = chat("<system\nS>\n<user\nsay:R>\n<assistant\n[B>]\n");
    assert_eq!(trained(record, &format!("{named} --source_prefix say:")), [prefixed]);
}

#[test]
fn settings_and_weights_choose_what_is_trained() {
    let record = json!({"system": "S", "messages": turns(&["Q", "A", "R", "B"])});
    let last_only = [chat(&TWO_ROUNDS.replace("[A>]", "A>"))];
    assert_eq!(trained(record.clone(), "--mask_history"), last_only);
    let everything = chat(&format!("[{}]", TWO_ROUNDS.replace(['[', ']'], "")));
    assert_eq!(trained(record.clone(), "--train_on_prompt"), [everything]);
    let mut weighted = record.clone();
    weighted["messages"][1]["weight"] = json!(0);
    assert_eq!(trained(weighted, ""), last_only);
    let mut emptied = record;
    emptied["messages"][1]["content"] = json!(null);
    assert_eq!(trained(emptied, ""), [chat(&TWO_ROUNDS.replace("[A>]", ">"))]);
}

#[test]
fn tool_calls_are_trained_and_their_results_are_not() {
    let tools = json!([{"name": "clock", "parameters": {}}]);
    let call = json!({"name": "clock", "arguments": {"city": "Oslo"}});
    let [question, answer] =
        [json!({"role": "user", "content": "Q"}), json!({"role": "assistant", "content": "Late"})];
    let share_gpt = json!({"tools": tools.to_string(), "conversations": [
        question,
        {"from": "function_call", "value": call.to_string()},
        {"from": "observation", "value": "midnight"},
        answer,
    ]});
    let open_ai = json!({"tools": tools, "messages": [
        question,
        {"role": "assistant", "content": null, "tool_calls": [
            {"id": "1", "function": {"name": "clock", "arguments": call["arguments"].to_string()}},
        ]},
        {"role": "tool", "tool_call_id": "1", "content": "midnight"},
        answer,
    ]});
    let firefly = json!({"tools": tools, "conversations": [
        question,
        {"role": "tool", "name": "clock", "parameters": call["arguments"], "observation": "midnight"},
        answer,
    ]});
    let example = trained(share_gpt, "");
    assert_eq!(trained(open_ai, ""), example);
    assert_eq!(trained(firefly, ""), example);
    let (ids, labels) = &example[0];
    let targets: Vec<u32> = labels.iter().filter_map(|&label| label.try_into().ok()).collect();
    let [whole, targets] = [ids, &targets].map(|ids| ORACLE.decode(ids, false).unwrap());
    assert!(whole.contains("parameters") && whole.contains("midnight"), "{whole}");
    assert!(targets.contains("Oslo") && targets.ends_with("Late<|im_end|>"), "{targets}");
    assert!(!targets.contains("parameters") && !targets.contains("midnight"), "{targets}");
}

#[test]
fn a_remark_and_its_tool_call_are_one_answer() {
    let call = json!({"name": "clock", "arguments": {}});
    let answer =
        json!({"role": "assistant", "content": "Wait", "tool_calls": [{"function": call}]});
    let record = json!({"messages": [{"role": "user", "content": "Q"}, answer]});
    assert_eq!(trained(record, ""), [chat(&format!("<user\nQ>\n<assistant\n[Wait\n{call}>]\n"))]);
}

#[test]
fn every_spelling_of_a_pair_gives_the_same_example() {
    let prompt = "<user\nQ>\n<assistant\nA>\n<user\nR>\n<assistant\n";
    let expected = [chat(&format!("{prompt}[good>]")), chat(&format!("{prompt}[go away>]"))];
    let context = turns(&["Q", "A", "R"]);
    let [good, bad] = ["good", "go away"].map(|answer| turns(&["Q", "A", "R", answer]));
    let typed = |mut messages: Value| {
        for message in messages.as_array_mut().unwrap() {
            message["content"] = json!([{"type": "text", "value": message["content"]}]);
            message["loss_weight"] = json!(f64::from(message["role"] == "assistant"));
        }
        messages
    };
    for record in [
        json!({"prompt": "unused", "messages": good, "chosen": good, "rejected": bad}),
        json!({"prompt": "R", "history": [["Q", "A"]], "chosen": "good", "rejected": "go away"}),
        json!({"prompt": context, "chosen": [good[3]], "rejected": [bad[3]]}),
        json!({"conversations": context, "chosen": {"from": "gpt", "value": "good"}, "rejected": bad[3]}),
        json!({"messages": good, "chosen": "good", "rejected": "go away"}),
        json!({"chosen_messages": typed(good.clone()), "rejected_messages": typed(bad.clone())}),
        json!({
            "prompt_ids": chat(prompt).0, "chosen_ids": chat("good>").0, "rejected_ids": chat("go away>").0,
        }),
    ] {
        assert_eq!(trained(record.clone(), DPO), expected, "{record}");
    }
}

#[test]
fn pre_tokenised_records_need_no_tokenizer() {
    let folder = Folder::new();
    let padded =
        json!({"input_ids": [7, 8, 0], "labels": [-100, 9, 0], "attention_mask": [1, 1, 0]});
    let plain = json!({"input_ids": [5, 6, 7, 8], "labels": [5, -100, 7.0, -100]});
    let plan = folder.plan("--train_file @/data.jsonl");
    let prepare = || trainer::data::prepare(&plan, None, 10, &|_, _, _| {});
    folder.write("data.jsonl", json_lines(&[plain, padded]));
    let train = prepare().unwrap().train.unwrap();
    let expected = [(vec![5, 6, 7, 8], vec![5, -100, 7, -100]), (vec![7, 8], vec![-100, 9])];
    assert_eq!(sequences(&train), expected);
    assert_eq!((train.total_tokens(), train.total_targets(), train.longest_sequence()), (6, 2, 4));
    assert!(train.preview(1, None).unwrap().ends_with("\n  5 6⟦ 7⟧ 8"));
    folder.write("data.jsonl", json_lines(&numbered(1)));
    assert_refused(prepare(), &["line 1", "no tokenizer", "`tokenizer_name_or_path`"]);
}

#[test]
fn a_malformed_record_is_named_by_file_line_and_field() {
    let message = |message: Value| json!({"messages": [{"role": "user", "content": "Q"}, message]});
    for (record, expected) in [
        (
            message(json!({"role": "narrator", "content": "A"})),
            "\"messages[1].role\": expected one of",
        ),
        (message(json!({"role": "assistant"})), "\"messages[1]\": the field \"content\""),
        (
            message(json!({"role": "gpt", "content": [{"type": "image"}]})),
            "\"messages[1].content[0].type\": only text can be trained, not a part of the type \"image",
        ),
        (
            message(json!({"role": "gpt", "content": "A", "images": ["a.png"]})),
            "\"messages[1].images\": only text",
        ),
        (
            json!({"instruction": "<image>Q", "output": "A", "image": "a.png"}),
            "\"image\": only text",
        ),
        (json!({"prompt": "Q", "output": "A", "image_path": "a.png"}), "\"image_path\": only text"),
        (
            json!({"messages": [
                {"role": "user", "content": [{"text": "Q"}, {"image": "a.png", "text": null}]},
                {"role": "assistant", "content": "A"},
            ]}),
            "\"messages[0].content[1].image\": only text",
        ),
        (json!({"prompt": "Q", "output": "A", "images": [], "videos": ["a"]}), "\"videos\": only"),
        (message(json!({"role": "gpt", "content": "A", "weight": 0.5})), "\"messages[1].weight\""),
        (message(json!("A")), "\"messages[1]\": expected an object"),
        (json!({"messages": "hello"}), "\"messages\": expected a JSON list"),
        (json!({"instruction": "Q", "ouput": "A"}), "the field \"output\""),
        (json!({"input": "Q", "output": "A"}), "`prompt_column`"),
        (json!({"instruction": "Q", "output": ["A", "B"]}), "\"output\": expected text"),
        (json!({"instruction": "Q", "output": 1e30}), "\"output\": the number is too long"),
        (json!({"instruction": "Q", "output": "A", "history": [["Q"]]}), "\"history[0]\""),
        (json!({"instruction": "Q", "output": "A", "images": ["a.png"]}), "\"images\""),
        (
            json!({"input_ids": [1, 320], "labels": [1, 2]}),
            "\"input_ids[1]\": expected an id within",
        ),
        (json!({"input_ids": [1, 2], "labels": [1, -1]}), "\"labels[1]\": expected an id within"),
        (json!({"input_ids": [1, 2.5], "labels": [1, 2]}), "\"input_ids[1]\": expected a whole"),
        (json!({"input_ids": [1, 2], "labels": [1]}), "\"labels\": it has 1 items"),
        (json!({"input_ids": [1, 2]}), "the field \"labels\" is missing"),
    ] {
        let records = [numbered(2), vec![record]].concat();
        assert_refused(prepare(&records, ""), &["data.jsonl: line 3: ", expected]);
    }
}

#[test]
fn a_shape_for_another_task_names_the_key_to_change() {
    let pair =
        json!({"prompt": "Q", "chosen": "A", "rejected": "B", "messages": turns(&["Q", "A"])});
    let conversation = json!({"messages": turns(&["Q", "A"])});
    for (record, flags, cure) in [
        (&pair, "", "dpo"),
        (&pair, PRETRAIN, "dpo"),
        (&conversation, DPO, "sft"),
        (&conversation, PRETRAIN, "sft"),
        (&json!({"text": "T"}), "", "pretrain"),
        (&json!({"input_ids": [1, 2], "labels": [1, 2]}), DPO, "sft"),
    ] {
        let result = prepare(std::slice::from_ref(record), flags);
        assert_refused(result, &[&format!("set `task_type` to {cure}")]);
    }
}

#[test]
fn a_tokenizer_larger_than_the_model_is_refused() {
    let folder = Folder::new();
    folder.write("data.jsonl", json_lines(&numbered(1)));
    let plan = folder.plan("--train_file @/data.jsonl");
    let result = trainer::data::prepare(&plan, Some(&TEMPLATE), 50, &|_, _, _| {});
    assert_refused(result, &["line 1", "outside the model's vocabulary of 50"]);
}

#[test]
fn records_with_nothing_to_learn_are_listed_and_refused_above_a_tenth() {
    use trainer::data::SkipReason::*;
    let pair = |chosen: Value, rejected: Value| json!({"prompt": "Q", "chosen": chosen, "rejected": rejected});
    let filler = json!({"instruction": "Q", "output": "A", "text": "T"});
    for (record, flags, reason) in [
        (json!({"instruction": "Q", "output": " "}), "", NoAnswer),
        (json!({"instruction": "Q", "output": null}), "", NoAnswer),
        (json!({"messages": []}), "", NoAnswer),
        (json!({"instruction": "", "output": "A"}), "", NoPrompt),
        (json!({"input_ids": [1, 2], "labels": [1, -100]}), "", NoTarget),
        (json!({"input_ids": [], "labels": []}), "", NoTarget),
        (json!({"text": ""}), PRETRAIN, NoText),
        (pair(json!("A"), json!("")), DPO, NoAnswer),
        (pair(json!("A"), json!("A")), DPO, SameAnswers),
        (pair(turns(&["Q", "A"]), turns(&["R", "B"])), DPO, DifferentPrompts),
    ] {
        let filler = if flags == DPO { pair(json!("A"), json!("B")) } else { filler.clone() };
        let records = [vec![filler; 9], vec![record]].concat();
        let tally = prepare(&records, flags).unwrap().tally;
        let printed = tally.to_string();
        assert!(printed.contains("10 read = 9 trained + 0 held out + 1 skipped"), "{printed}");
        assert!(printed.contains(&format!("data.jsonl: line 10: {reason}")), "{printed}");
        assert_refused(prepare(&records[1..], flags), &["1 of 9 records", "line 9"]);
    }
}

#[test]
fn the_preview_marks_targets_and_escapes_what_could_steer_a_terminal() {
    let record = json!({"instruction": "\u{1b}[2J⟦好", "output": "A\r"});
    let train = prepare(&[record], "").unwrap().train.unwrap();
    let preview = train.preview(3, Some(TEMPLATE.tokenizer())).unwrap();
    let expected = r"<|im_start|>user\n\u{1b}[2J\u{27e6}好<|im_end|>\n<|im_start|>assistant\n⟦A\r<|im_end|>⟧\n";
    assert!(preview.ends_with(expected), "{preview}");
}
