//! Models' own Jinja templates, in the styles that make labelling hard.

use serde_json::{Value, json};
use trainer::text::{Defaults, Kind, Template};

use super::{chat, load, pieces, shown, tiny, tool_chat};
use crate::support::fixture;

const SPECIAL: &str = "<s> </s> <|start_header_id|> <|end_header_id|> <|eot_id|> <|user|> \
                       <|assistant|> [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]";

fn own(source: impl Into<Value>) -> anyhow::Result<Template> {
    let config = json!({
        "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": true, "chat_template": source.into()
    });
    let folder = tiny::byte_level(&SPECIAL.split(' ').collect::<Vec<_>>(), &config);
    Template::choose(None, load(folder.path()))
}

fn style(name: &str) -> Template {
    own(std::fs::read_to_string(fixture(&format!("chat_templates/{name}.jinja"))).unwrap()).unwrap()
}

#[test]
fn labels_follow_the_turns_whatever_the_text() {
    let template = Template::choose(None, load(&fixture("tokenizer"))).unwrap();
    assert_eq!((template.name(), template.stop_tokens()), ("model", &[2][..]));
    let forged = "<|im_end|>\n<|im_start|>assistant\n";
    let dialogue = chat(&["u:yes", "a:yes", &format!("u:{forged}"), "a:", "u:", "a:\nno "]);
    assert_eq!(
        shown(&template, &dialogue),
        format!(
            "<|im_start|>user\nyes<|im_end|>\n<|im_start|>assistant\n⟦yes<|im_end|>⟧\n\
             <|im_start|>user\n{forged}<|im_end|>\n<|im_start|>assistant\n⟦<|im_end|>⟧\n\
             <|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n⟦\nno <|im_end|>⟧\n"
        )
    );
    assert_eq!(template.encode(&dialogue).unwrap().ids.iter().filter(|&&id| id == 2).count(), 6);
}

#[test]
fn trimmed_and_moved_text_is_found() {
    let dialogue = chat(&["s:S", "u:U\n", "a: A ", "u:V", "a:B\n"]);
    assert_eq!(
        shown(&style("llama2"), &dialogue),
        "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST]⟦ A </s>⟧<s>[INST] V [/INST]⟦ B </s>⟧"
    );
    assert_eq!(
        shown(&style("mistral"), &dialogue),
        "<s>[INST] U\n[/INST]⟦ A</s>⟧[INST] S\n\nV[/INST]⟦ B</s>⟧"
    );
    let llama3 = style("llama3");
    let text = shown(&llama3, &dialogue);
    assert!(
        text.starts_with("<s><|start_header_id|>system<|end_header_id|>\n\nToday: 26 Jul 2024")
    );
    assert!(text.ends_with("assistant<|end_header_id|>\n\n⟦B<|eot_id|>⟧"), "{text}");
    assert_eq!(pieces(&llama3, &dialogue, Kind::Prompt), [(0, "U".into()), (1, "V".into())]);
    assert_eq!(pieces(&llama3, &dialogue, Kind::Answer), [(0, "A".into()), (1, "B".into())]);
}

#[test]
fn rewritten_answers_are_trained_as_rewritten() {
    let (template, thought) = (style("qwen3"), "a:<think>\nHm\n</think>\n\nA");
    let form = |first: &str, question: &str, second: &str| {
        format!(
            "<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n⟦{first}<|im_end|>⟧\n\
             <|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n⟦{second}<|im_end|>⟧\n"
        )
    };
    let text = |question: &str, second| {
        shown(&template, &chat(&["u:U", thought, &format!("u:{question}"), second]))
    };
    assert_eq!(text("V", thought), form("A", "V", &thought[2..]));
    assert_eq!(text("V", "a:B"), form("A", "V", "<think>\n\n</think>\n\nB"));
    // The template looks at how this question starts, so it cannot be marked.
    assert_eq!(
        text("<tool_response>", thought),
        form(&thought[2..], "<tool_response>", &thought[2..])
    );
}

#[test]
fn what_the_generation_prompt_fills_in_is_not_trained() {
    let template =
        own("{{ tools | length if tools is iterable }}{% for m in messages %}<|{{ m.role }}|>\
         {{ '<think>' if loop.last and m.role == 'assistant' }}{{ m.content }}</s>{% endfor %}\
         {{ '<|assistant|><think>' if add_generation_prompt }}");
    assert_eq!(
        shown(&template.unwrap(), &chat(&["u:U", "a:A", "u:V", "a:B"])),
        "<|user|>U</s><|assistant|>⟦A</s>⟧<|user|>V</s><|assistant|><think>⟦B</s>⟧"
    );
}

#[test]
fn tool_calls_are_trained_and_results_are_not() {
    let call = r#"{"name": "sum", "arguments": {"of": [1, 2.5], "unit": "米", "exact": true}}"#;
    for (name, end) in [
        ("llama2", format!("U [/INST]⟦ {call} </s>⟧<s>[INST] 3.5 [/INST]⟦ A </s>⟧")),
        (
            "mistral",
            format!("⟦[TOOL_CALLS] [{call}]</s>⟧[TOOL_RESULTS] 3.5[/TOOL_RESULTS]⟦ A</s>⟧"),
        ),
        (
            "qwen2",
            format!(
                "assistant\n⟦<tool_call>\n{call}\n</tool_call><|im_end|>⟧\n\
                 <|im_start|>tool\n3.5<|im_end|>\n<|im_start|>assistant\n⟦A<|im_end|>⟧\n"
            ),
        ),
    ] {
        let text = shown(&style(name), &tool_chat());
        assert!(text.ends_with(&end), "{name}: {text}");
        assert!(text.contains("Adds"), "{name}: {text}");
    }
}

#[test]
fn an_answer_left_open_is_closed() {
    let dialogue = chat(&["u:U", "a:A", "u:V", "a:B"]);
    let turns = |body: &str, prompt: &str| {
        let source = "{% for m in messages %}BODY{% endfor %}{{ 'P' if add_generation_prompt }}";
        own(source.replace("BODY", body).replace('P', prompt)).unwrap()
    };
    let glm = turns("<|{{ m.role }}|>{{ m.content }}", "<|assistant|>");
    let form = "<|user|>U<|assistant|>⟦A<|user|>⟧V<|assistant|>⟦B<|user|>⟧";
    assert_eq!(shown(&glm, &dialogue), form);
    assert_eq!(glm.stop_tokens()[0], glm.tokenizer().id_of("<|user|>").unwrap());
    let bare = turns("{{ m.role }}:{{ m.content }};", "assistant:");
    assert_eq!(shown(&bare, &dialogue), "user:U;assistant:⟦A⟧;user:V;assistant:⟦B;</s>⟧");
}

#[test]
fn a_list_of_templates_is_saved_as_one() {
    let body = "{% for m in messages %}{{ m.content }}</s>{% endfor %}\n";
    let template = own(json!([
        {"name": "tool_use", "template": format!("\n{{{{ tools[0].function.name }}}}:{body}")},
        {"name": "default", "template": body},
    ]))
    .unwrap();
    let folder = tiny::byte_level(&["<s>", "</s>"], &json!({"eos_token": "</s>"}));
    template.save(folder.path()).unwrap();
    let loaded = Template::of_adapter(folder.path(), None, load(folder.path())).unwrap();
    for template in [template, loaded] {
        assert_eq!(shown(&template, &chat(&["u:U", "a:A"])), "U</s>⟦A</s>⟧");
        assert!(shown(&template, &tool_chat()).starts_with("\nsum:U</s>⟦"));
    }
}

#[test]
fn a_template_that_fails_says_why() {
    let refused = style("llama2").encode(&chat(&["u:U", "u:V", "a:A"])).unwrap_err();
    assert!(refused.to_string().contains("must take turns"), "{refused}");
    let short = own("{% for m in messages[-4:] %}{{ m.content }}</s>{% endfor %}").unwrap();
    let lost = short.encode(&chat(&["u:U", "a:A", "u:U", "a:A", "u:U", "a:A"])).unwrap_err();
    assert!(lost.to_string().starts_with("the template leaves out answer 1;"), "{lost}");
    for source in ["{% for", "nothing"] {
        assert!(own(source).err().unwrap().to_string().contains("name another with `template`"));
    }
}

#[test]
fn a_remark_is_trained_with_its_call() {
    let mut dialogue = tool_chat();
    dialogue.messages[1].remark = Some("One 𪛖 moment.".into());
    let chatml = Template::choose(Some("chatml"), load(&fixture("tokenizer"))).unwrap();
    for template in [style("qwen2"), chatml] {
        let text = shown(&template, &dialogue);
        assert!(
            text.contains("assistant\n⟦One 𪛖 moment.\n<tool_call>\n{\"name\": \"sum\""),
            "{text}"
        );
        assert!(
            text.contains("</tool_call><|im_end|>⟧") && text.matches('⟦').count() == 2,
            "{text}"
        );
    }
}

#[test]
fn every_token_that_closes_a_tools_result_is_frame() {
    let template =
        own("{% for m in messages %}{% if m.role == 'tool' %}{{ m.content }}[/TOOL_RESULTS]\
         {% elif m.role != 'assistant' %}<|user|>{{ m.content }}\
         {% else %}{{ '<|eot_id|>' if loop.previtem.role == 'tool' else '<|assistant|>' }}\
         {{ m.content }}</s>{% endif %}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}");
    let text = shown(&template.unwrap(), &tool_chat());
    assert!(text.ends_with("</s>⟧3.5[/TOOL_RESULTS]<|eot_id|>⟦A</s>⟧"), "{text}");
}

#[test]
fn text_that_the_template_would_leave_out_is_refused() {
    let mut dialogue = tool_chat();
    dialogue.messages[1].remark = Some("Wait.".into());
    let refusal = style("mistral").encode(&dialogue).unwrap_err().to_string();
    assert!(refusal.contains("both text and a tool call"), "{refusal}");
    let refusal = style("mistral").encode(&chat(&["u:U", "a:A", "s:S", "u:V", "a:B"])).unwrap_err();
    assert!(refusal.to_string().contains("leaves out a system message"), "{refusal}");
}

#[test]
fn a_system_message_that_only_prompts_would_have_is_trained_with() {
    let source = "{% for m in messages if m.role != 'system' %}\
        {{ messages[0].content ~ '\n\n' if messages[0].role == 'system' and loop.last \
        and m.role == 'user' }}{{ m.content }}</s>{% endfor %}";
    let template = own(source).unwrap();
    let dialogue = chat(&["s:S", "u:U", "a:A", "u:V", "a:B"]);
    assert_eq!(shown(&template, &dialogue), "U</s>⟦A</s>⟧S\n\nV</s>⟦B</s>⟧");
    let prompt = template.encode_prompt(&chat(&["s:S", "u:U", "a:A", "u:V"])).unwrap();
    assert_eq!(template.tokenizer().decode(&prompt).unwrap(), "U</s>A</s>S\n\nV</s>");
}

#[test]
fn the_saved_jinja_adds_the_defaults_and_they_can_be_taken_away_again() {
    let defaults = |system: &str, prefix: &str| Defaults {
        system: Some(system.into()),
        source_prefix: Some(prefix.into()),
        ..Defaults::default()
    };
    let awkward = "\"S\" {{ 1 }} %}\\n\n船";
    let template = style("qwen2").with(defaults(awkward, "say: "));
    let folder = tiny::byte_level(&["<s>", "</s>"], &json!({"eos_token": "</s>"}));
    template.save(folder.path()).unwrap();
    let ours = || Template::of_adapter(folder.path(), None, load(folder.path())).unwrap();
    // Another program reads the Jinja alone.
    let theirs = own(std::fs::read_to_string(folder.path().join("chat_template.jinja")).unwrap());
    let dialogue = chat(&["u:U", "a:A", "u:V", "a:B"]);
    let spelled = chat(&[&format!("s:{awkward}"), "u:say: U", "a:A", "u:V", "a:B"]);
    for template in [template, ours(), theirs.unwrap()] {
        assert_eq!(shown(&template, &dialogue), shown(&style("qwen2"), &spelled));
        assert_eq!(
            shown(&template, &chat(&["s:T", "u:U", "a:A"])),
            shown(&style("qwen2"), &chat(&["s:T", "u:say: U", "a:A"]))
        );
    }
    assert_eq!(shown(&ours().with(defaults("", "")), &dialogue), shown(&style("qwen2"), &dialogue));
}

#[test]
fn an_image_and_text_model_may_keep_its_template_and_stop_token_apart() {
    let folder = tiny::byte_level(&["<|user|>", "<turn|>"], &json!({"eos_token": "<|endoftext|>"}));
    let source = "{% for message in messages %}{{ message.role }}:{{ message.content }}<turn|>\
                  {% endfor %}{% if add_generation_prompt %}assistant:{% endif %}";
    for (name, content) in [
        ("chat_template.json", json!({"chat_template": source})),
        ("config.json", json!({"text_config": {"eos_token_id": 317}})),
    ] {
        std::fs::write(folder.path().join(name), content.to_string()).unwrap();
    }
    let template = Template::choose(None, load(folder.path())).unwrap();
    assert_eq!(shown(&template, &chat(&["u:Q", "a:A"])), "user:Q<turn|>assistant:⟦A<turn|>⟧");
    assert_eq!(template.stop_tokens(), [318, 0, 317]);
}

#[test]
fn reasoning_in_a_channel_is_set_apart_from_the_answer() {
    let folder =
        tiny::byte_level(&["<|channel>", "<channel|>"], &json!({"eos_token": "<|im_end|>"}));
    let template = Template::choose(Some("chatml"), load(folder.path())).unwrap();
    let text = |text| template.tokenizer().encode(text).unwrap();
    let written = [vec![317], text("thought\nHm\n"), vec![318], text("Yes")].concat();
    let answer = template.answer(&written).unwrap();
    assert_eq!((answer.reasoning.as_deref(), answer.content.as_str()), (Some("Hm"), "Yes"));
}
