//! Our tokens against those of sentencepiece, tiktoken, tokenizers and transformers.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use trainer::text::{ChatRole, Conversation, Defaults, Template};

use super::{chat, load, mixed_texts, tool_chat};
use crate::support::{fixture, python, shared};

fn built_tokenizers() -> tempfile::TempDir {
    let scratch = tempfile::tempdir().unwrap();
    python("text_reference.py", &["build".as_ref(), &shared("golden/tokenizers"), scratch.path()]);
    scratch
}

fn reference_ids(jobs: &[Value], scratch: &Path) -> Vec<Vec<Vec<u32>>> {
    let file = scratch.join("jobs.json");
    std::fs::write(&file, json!(jobs).to_string()).unwrap();
    serde_json::from_value(python("text_reference.py", &["run".as_ref(), &file])).unwrap()
}

#[test]
#[ignore = "needs TRAINER_PYTHON, TRAINER_SHARED and the Hub"]
fn mixed_text_gives_the_reference_tokens() {
    let scratch = built_tokenizers();
    let folders = [scratch.path(), &shared("golden/tokenizers")].map(|all| all.read_dir().unwrap());
    let folders: Vec<PathBuf> = folders.into_iter().flatten().map(|f| f.unwrap().path()).collect();
    assert_eq!(folders.len(), 15);
    let mut texts = mixed_texts(2000, 40);
    texts.push(texts.concat());
    let jobs: Vec<_> = folders.iter().map(|f| json!({"folder": f, "texts": texts})).collect();

    for (folder, expected) in folders.iter().zip(reference_ids(&jobs, scratch.path())) {
        let tokenizer = load(folder);
        assert_eq!(expected.len(), texts.len());
        for (text, ids) in texts.iter().zip(expected) {
            let start: String = text.chars().take(300).collect();
            assert!(tokenizer.encode(text).unwrap() == ids, "{}: {start:?}", folder.display());
        }
    }
}

/// A conversation as transformers takes it.
fn for_transformers(conversation: &Conversation, prompt: bool) -> Value {
    let messages = conversation.messages.iter().map(|message| match message.role {
        ChatRole::FunctionCall => {
            let function: Value = serde_json::from_str(&message.content).unwrap();
            let call = json!({"id": "call00001", "type": "function", "function": function});
            json!({"role": "assistant", "content": "", "tool_calls": [call]})
        }
        ChatRole::Observation => {
            json!({"role": "tool", "content": message.content, "tool_call_id": "call00001"})
        }
        role => json!({"role": format!("{role:?}").to_lowercase(), "content": message.content}),
    });
    let tools = Some(&conversation.tools).filter(|tools| !tools.is_empty());
    json!({"messages": messages.collect::<Vec<_>>(), "tools": tools, "prompt": prompt})
}

/// Dialogues of mixed text; `tidy` keeps white space from the start of a message.
fn dialogues(tidy: bool) -> Vec<Conversation> {
    let mut dialogues = vec![
        chat(&[
            "u:Why?",
            "a:<think>\nSo.\n</think>\n\nSo.",
            "u:And?",
            "a:<think>\nHm\n</think>\n\nNo",
        ]),
        chat(&["u:Q", "a:A", "u:<tool_response>1</tool_response>", "a:<think>\nHm\n</think>\n\n"]),
    ];
    for (index, texts) in mixed_texts(200, 8).chunks(5).enumerate() {
        let messages = ["s:", "u:", "a:", "u:", "a:"].iter().zip(texts).skip(index % 2);
        let messages: Vec<_> = messages
            .map(|(&role, text)| [role, if tidy { "x" } else { "" }, text].concat())
            .collect();
        dialogues.push(chat(&messages.iter().map(String::as_str).collect::<Vec<_>>()));
    }
    dialogues
}

#[test]
#[ignore = "needs TRAINER_PYTHON, TRAINER_SHARED and the Hub"]
fn chats_give_the_tokens_of_apply_chat_template() {
    // A tokenizer; a template of ours, a model's in the style of a family, or the tokenizer's own;
    // and whether it has tools.
    let mut cases = vec![
        ("smollm2", "own", false),
        ("llama2", "llama2.jinja", false),
        ("mistral", "llama2.jinja", false),
        ("general", "llama2.jinja", false),
        ("mistral", "mistral.jinja", false),
        ("llama3", "llama3.jinja", true),
        ("qwen2", "qwen2.jinja", true),
        ("qwen2", "qwen3.jinja", false),
        ("llama2", "mistral", false),
        ("mistral", "mistral", true),
        ("llama3", "llama3", false),
    ];
    cases.extend(["qwen", "qwen3", "chatml", "glm4"].map(|name| ("qwen2", name, true)));
    for name in ["llama2", "llama2-zh", "alpaca", "vicuna", "plain"] {
        cases.extend(["llama2", "mistral", "qwen2"].map(|tokenizer| (tokenizer, name, false)));
    }

    let scratch = built_tokenizers();
    let (mut jobs, mut ours) = (Vec::new(), Vec::new());
    for (index, &(tokenizer, name, tools)) in cases.iter().enumerate() {
        let (folder, saved) =
            (scratch.path().join(tokenizer), scratch.path().join(index.to_string()));
        std::fs::create_dir(&saved).unwrap();
        let is_named = name != "own" && !name.ends_with(".jinja");
        let own = folder.join("chat_template.jinja");
        if name.ends_with(".jinja") {
            std::fs::copy(fixture("chat_templates").join(name), &own).unwrap();
        }
        let text = |text: &str| (index % 2 == 1).then(|| text.to_owned());
        let defaults = Defaults {
            system: text("Be \"brief\" %}\\n\n船"),
            source_prefix: text("say:"),
            ..Defaults::default()
        };
        let template = Template::choose(is_named.then_some(name), load(&folder)).unwrap();
        let template = template.with(defaults);
        template.save(&saved).unwrap();

        let (mut chats, mut ids) = (Vec::new(), Vec::new());
        for mut dialogue in dialogues(is_named).into_iter().chain(tools.then(tool_chat)) {
            chats.push(for_transformers(&dialogue, false));
            ids.push(template.encode(&dialogue).unwrap().ids);
            dialogue.messages.pop();
            chats.push(for_transformers(&dialogue, true));
            ids.push(template.encode_prompt(&dialogue).unwrap());
        }
        let source = saved.join("chat_template.jinja");
        jobs.push(json!({"folder": folder, "template": source, "chats": chats}));
        ours.push((template, ids));
    }

    let expected = reference_ids(&jobs, scratch.path());
    for ((case, (template, ours)), expected) in cases.iter().zip(ours).zip(expected) {
        assert_eq!(ours.len(), expected.len());
        for (ours, expected) in ours.iter().zip(&expected) {
            let text = |ids| template.tokenizer().decode(ids).unwrap();
            assert_eq!(text(ours), text(expected), "{case:?}");
            assert_eq!(ours, expected, "{case:?}: {:?}", text(ours));
        }
    }
}

#[test]
#[ignore = "needs TRAINER_PYTHON and TRAINER_SHARED"]
fn each_familys_own_template_gives_transformers_ids_and_trains_its_answers() {
    let stops = [
        ("gemma gemma3", "<end_of_turn>"),
        ("gemma4_v5 gemma4_v10", "<turn|>"),
        ("phi3 phi3_5 phi4_mini", "<|end|>"),
        ("qwen3_5_nothink qwen3_5_think qwen3_coder_next phi4 smollm3", "<|im_end|>"),
        ("mistral_nemo mistral_medium_3_5", "</s>"),
        ("glm4moe", "<|user|>"),
    ];
    let scratch = tempfile::tempdir().unwrap();
    let vocabularies = shared("golden/tokenizers");
    python("text_reference.py", &["families".as_ref(), &vocabularies, scratch.path()]);
    let texts = mixed_texts(60, 12).into_iter().map(|text| format!("x{}y", text.replace('<', "")));
    let texts = Vec::from_iter(texts);

    let (mut jobs, mut ours) = (Vec::new(), Vec::new());
    for (name, stop) in
        stops.iter().flat_map(|(all, stop)| all.split(' ').map(move |it| (it, stop)))
    {
        let folder = scratch.path().join(name);
        // With reasoning on, Qwen3.5's prompt ends inside what transformers makes one token.
        let plain = Defaults { enable_thinking: Some(false), ..Defaults::default() };
        let template = Template::choose(None, load(&folder)).unwrap().with(plain);
        let stop = template.tokenizer().id_of(stop).unwrap();
        assert_eq!(template.stop_tokens()[0], stop, "{name}");
        let (mut chats, mut ids) = (Vec::new(), Vec::new());
        for pair in texts.chunks(2) {
            let dialogue = chat(&[&format!("u:{}", pair[0]), &format!("a:{}", pair[1])]);
            let encoded = template.encode(&dialogue).unwrap();
            let trained = encoded.pieces.iter().filter(|piece| piece.kind.is_trained());
            let trained =
                Vec::from_iter(trained.flat_map(|it| &encoded.ids[it.tokens.clone()]).copied());
            let text = |ids: &[u32]| template.tokenizer().plain_text(ids).unwrap();
            let answer = template.tokenizer().encode(&pair[1]).unwrap();
            assert_eq!((text(&trained), trained.last()), (text(&answer), Some(&stop)), "{name}");

            let mut chat = for_transformers(&dialogue, false);
            chat["variables"] = json!({"enable_thinking": false});
            chats.push(chat);
            // GLM's answers end with the next question's marker, which transformers leaves out.
            ids.push(encoded.ids[..encoded.ids.len() - usize::from(name == "glm4moe")].to_vec());
        }
        let source = folder.join("chat_template.jinja");
        jobs.push(json!({"folder": folder, "template": source, "chats": chats}));
        ours.push((name, ids));
    }
    for ((name, ours), expected) in ours.into_iter().zip(reference_ids(&jobs, scratch.path())) {
        assert_eq!(ours, expected, "{name}");
    }
}
