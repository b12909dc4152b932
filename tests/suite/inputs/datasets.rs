//! Datasets by Hub name, on the stand-in.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::stand_in::{Hub, Reply, TOKEN, commit};
use super::{TWO_STEPS, check, dumped, expect_refusal, write};
use crate::model::support::with_tokenizer;
use crate::runs::{ADAPTER, Scratch, expect_status};
use crate::support::{fixture, python, trainer};

const ROWS: u32 = 5;
const SHARDS: &str = "data/train-00000-of-00003.jsonl data/train-00001-of-00003.jsonl \
                      data/train-00002-of-00003.jsonl data/test-00000-of-00001.jsonl train.jsonl";
const CONFIGS: &str = "---
configs:
- config_name: first
  data_files:
  - split: train
    path: [./b/*.jsonl, a.jsonl]
  - split: extra_1
    path: b/**
- config_name: second
  data_dir: c
  default: true
---
# A card";
const CONFIGURED: &str = "a.jsonl b/1.jsonl b/2.jsonl b/deep/3.jsonl c/train.jsonl c/test.jsonl";

/// A dataset's files and card, the arguments of `load_dataset`, and the numbers of the files read.
fn layouts() -> Vec<(&'static str, &'static str, Value, Vec<u32>)> {
    let split = |name: &str| json!({ "split": name });
    let by_folder = "x/train/b.jsonl training-2/a.jsonl dev/a.jsonl val.jsonl my_eval/a.jsonl";
    let by_name = "my.train.jsonl train0.jsonl retrain.jsonl a/valid_1.jsonl contest.jsonl";
    let unnamed =
        "b.jsonl a/c.json a.jsonl .hidden.jsonl __MACOSX/a.jsonl dataset_infos.json x.csv";
    vec![
        (SHARDS, "", split("train"), vec![0, 1, 2]),
        (SHARDS, "", split("test+train"), vec![3, 0, 1, 2]),
        (SHARDS, "", split("all"), vec![0, 1, 2, 3]),
        (
            SHARDS,
            "",
            json!({"split": "train", "data_files": ["train.jsonl", "*/test*"]}),
            vec![4, 3],
        ),
        (by_folder, "", split("train"), vec![0, 1]),
        (by_folder, "", split("validation+test"), vec![2, 4]),
        (by_name, "# No YAML", split("train+validation"), vec![1, 0, 3]),
        (unnamed, "---\nlicense: mit\n---\n", split("train"), vec![2, 1, 0]),
        ("a.jsonl", "---\nA rule: and no: YAML\n", split("train"), vec![0]),
        (CONFIGURED, CONFIGS, split("train+test"), vec![4, 5]),
        (
            CONFIGURED,
            CONFIGS,
            json!({"name": "first", "split": "train+extra_1"}),
            vec![1, 2, 0, 1, 2, 3],
        ),
        (CONFIGURED, "", json!({"data_dir": "b", "split": "train"}), vec![1, 2, 3]),
    ]
}

/// A record's tokens are the number of its file and of its row.
fn write_dataset(scratch: &Scratch, folder: &str, files: &str, card: &str) {
    for (name, file) in files.split(' ').zip(0..) {
        let record =
            |row| format!("{}\n", json!({"input_ids": [file, row], "labels": [-100, row]}));
        let content = String::from_iter((0..ROWS).map(record));
        // The library reads this one for its own settings.
        write(
            scratch,
            &format!("{folder}/{name}"),
            if name == "dataset_infos.json" { "{}" } else { &content },
        );
    }
    if !card.is_empty() {
        write(scratch, &format!("{folder}/README.md"), card);
    }
}

fn serve(files: &str, card: &str) -> (Scratch, Hub) {
    let scratch = Scratch::new();
    write_dataset(&scratch, "served", files, card);
    let hub = Hub::serve(&scratch.path("served"));
    (scratch, hub)
}

fn offline(scratch: &Scratch, flags: &str) -> Command {
    check(scratch, &fixture("models/llama3"), flags)
}

fn fetched(scratch: &Scratch, hub: &Hub, mut item: Value) -> Vec<Vec<u32>> {
    item["path"] = "owner/set".into();
    dumped(hub.client(offline(scratch, &format!("--datasets {item}"))))
}

fn downloads(hub: &Hub) -> Vec<String> {
    let requests = hub.requests().into_iter().filter(|request| request.method == "GET");
    requests.filter_map(|it| Some(it.path.split_once("/data/")?.1[..11].to_owned())).collect()
}

#[test]
fn the_card_and_the_usual_names_choose_the_files() {
    for (files, card, item, numbers) in layouts() {
        let (scratch, hub) = serve(files, card);
        let rows = numbers.iter().flat_map(|&file| (0..ROWS).map(move |row| vec![file, row]));
        assert_eq!(fetched(&scratch, &hub, item.clone()), Vec::from_iter(rows), "{files}: {item}");
    }
}

#[test]
#[ignore = "needs TRAINER_PYTHON with datasets"]
fn files_and_rows_are_those_of_the_datasets_library() {
    let slices = "train[:7] train[4:11] train[-6:] train[-12:-4] train[3:-3] train[-9:8] train[:10%] \
                  train[30%:50%] train[-30%:] train[-1%:] train[70%:100%] train[5:1_000] \
                  test[:2]+train[-99:1]";
    let sliced = slices.split(' ').map(|it| (SHARDS, "", json!({ "split": it }), Vec::new()));
    let scratch = Scratch::new();
    let mut arguments = Vec::new();
    let mut ours = Vec::new();
    for (index, (files, card, mut item, _)) in layouts().into_iter().chain(sliced).enumerate() {
        let folder = format!("set{index}");
        write_dataset(&scratch, &folder, files, card);
        ours.push(fetched(&Scratch::new(), &Hub::serve(&scratch.path(&folder)), item.clone()));
        item["path"] = json!(scratch.path(&folder));
        arguments.push(item);
    }
    let cases = write(&scratch, "cases.json", json!(arguments).to_string());
    let theirs = python("dataset_rows.py", &[&cases]);
    for (index, rows) in ours.iter().enumerate() {
        assert_eq!(json!(rows), theirs[index], "{}", arguments[index]);
    }
}

#[test]
fn a_slice_downloads_only_the_files_that_it_needs() {
    let card = "---\ndataset_info:\n  splits:\n  - name: train\n    num_examples: 15\n---\n";
    for (flags, first, rows, files) in [
        ("--split train[3:7]", [0, 3], 4, &["train-00000", "train-00001"][..]),
        ("--split train[-5:]", [2, 0], 5, &["train-00002"]),
        ("--split train[:30%]", [0, 0], 4, &["train-00000"]),
        ("--max_samples 5", [0, 0], 5, &["train-00000"]),
        ("--split train[:1] --do_eval", [0, 0], 1, &["train-00000", "test-00000-"]),
    ] {
        let (scratch, hub) = serve(SHARDS, card);
        let flags = format!("--dataset_name owner/set {flags}");
        let ids = dumped(hub.client(offline(&scratch, &flags)));
        assert_eq!((&ids[0][..], ids.len()), (&first[..], rows), "{flags}");
        assert_eq!(downloads(&hub), files, "{flags}");
        assert_eq!(dumped(offline(&scratch, &flags)), ids, "{flags}, from the cache");
    }
}

#[test]
fn llama_factorys_entries_name_hub_datasets() {
    let (scratch, hub) = serve(CONFIGURED, CONFIGS);
    let info = json!({
        "a": {"hf_hub_url": "owner/set", "subset": "first", "split": "extra_1[-1:]"},
        "b": {"hf_hub_url": "owner/set", "ms_hub_url": "other/set", "folder": "b/deep", "num_samples": 2},
    });
    write(&scratch, "data/dataset_info.json", info.to_string());
    let ids = dumped(hub.client(offline(&scratch, "--dataset a,b")));
    assert_eq!((&ids[0], Vec::from_iter(ids.iter().map(|it| it[0]))), (&vec![3, 4], vec![3; 3]));
    let online = offline(&scratch, "--dataset owner/set --dataset_dir ONLINE");
    assert_eq!(dumped(hub.client(online))[0], [4, 0]);
}

#[test]
fn a_run_that_only_evaluates_fetches_no_training_split() {
    let (scratch, hub) = serve(SHARDS, "");
    let flags = "--dataset_name owner/set --do_train false --do_eval";
    assert_eq!(dumped(hub.client(offline(&scratch, flags)))[0], [3, 0]);
    assert_eq!(downloads(&hub), ["test-00000-"]);
}

#[test]
fn a_resumed_run_keeps_its_commit_and_a_new_run_follows_the_branch() {
    let (scratch, hub) = serve("train.jsonl", "");
    let train = |output| {
        let command = scratch.command(output, &format!("{TWO_STEPS} --dataset_name owner/set"));
        expect_status(&mut hub.client(command), 0)
    };
    assert!(!train("out").contains(TOKEN));
    let adapter = scratch.path("out").join(ADAPTER);
    let unbroken = fs::read(&adapter).unwrap();
    write_dataset(&scratch, "newer", "other.jsonl train.jsonl", "");
    hub.push(&scratch.path("newer"));
    assert_eq!(fetched(&scratch, &hub, json!({}))[0], [1, 0]);
    assert_eq!(fetched(&scratch, &hub, json!({"revision": commit(0)}))[0], [0, 0]);

    fs::remove_dir_all(scratch.path("hf")).unwrap();
    let resume = "--dataset_name owner/set --resume_from_checkpoint out/checkpoint-1";
    expect_status(&mut hub.client(scratch.command("again", &format!("{TWO_STEPS} {resume}"))), 0);
    assert_eq!(fs::read(scratch.path("again").join(ADAPTER)).unwrap(), unbroken);
    assert!(train("out").contains("holds this run, finished"));
}

#[test]
fn a_long_list_of_files_is_read_by_pages_and_the_cache_outlives_the_hub() {
    let (scratch, hub) = serve("a.jsonl b.jsonl", "");
    hub.plant(|request, reply| {
        let page = |path| Reply::new(200, json!([{"type": "file", "path": path}]).to_string());
        match &request.path {
            path if path.contains("/revision/") => {
                Reply::new(200, json!({"sha": commit(0)}).to_string())
            }
            path if path.ends_with("cursor=2") => page("../../b.jsonl"),
            path if path.ends_with("cursor=1") => {
                page("b.jsonl").with("Link", "</x?cursor=2>; rel=\"next\"")
            }
            path if path.contains("/tree/") => {
                page("a.jsonl").with("Link", "</x?cursor=1>; rel=\"next\"")
            }
            _ => reply,
        }
    });
    let ids = fetched(&scratch, &hub, json!({}));
    assert_eq!(ids.len(), 10);
    hub.plant(|_, _| Reply::failure(503));
    assert_eq!(fetched(&scratch, &hub, json!({})), ids);
}

#[test]
fn what_cannot_be_fetched_is_explained() {
    let several = CONFIGS.replace("  default: true\n", "");
    let (scratch, hub) =
        serve(&format!("{CONFIGURED} scripted.py z/a.jsonl z/b.jsonl.xz"), &several);
    let online = |flags| hub.client(offline(&scratch, &format!("--dataset_name {flags}")));
    expect_refusal(&mut offline(&scratch, "--dataset_name owner/set"), "HF_HUB_OFFLINE is set");
    expect_refusal(
        online("owner/set").env_remove("HF_TOKEN"),
        "accept its licence and set HF_TOKEN",
    );
    for (flags, words) in [
        ("nobody/set", "check the name"),
        ("owner/set --dataset_revision v9", "no such branch"),
        ("owner/set", "one of first, second"),
        ("owner/set --dataset_config frist", "did you mean \"first\"?"),
        ("owner/set --dataset_config first --split test", "it has train, extra_1"),
        ("owner/set --dataset_config first --do_eval", "no split validation or test"),
        ("owner/scripted", "scripts are never run"),
    ] {
        expect_refusal(&mut online(flags), words);
    }
    let packed = r#"--datasets {"path":"owner/set","data_dir":"z"}"#;
    expect_refusal(&mut hub.client(offline(&scratch, packed)), "b.jsonl.xz cannot be read");
    assert!(hub.requests().iter().all(|request| !request.path.ends_with(".py")));
    expect_refusal(&mut online("misspelt.jsonl"), "cannot open the data");
    assert!(hub.requests().is_empty());

    let mut with_flag = online("owner/set --dataset_config first");
    expect_status(with_flag.env_remove("HF_TOKEN").args(["--hub_token", TOKEN]), 0);
}

/// The fixture that `save_to_disk` wrote, uploaded with a cache in it.
fn serve_saved() -> (Scratch, Hub) {
    let scratch = Scratch::new();
    let saved = fixture("datasets/saved");
    for path in glob::glob(&format!("{}/**/*.*", saved.display())).unwrap().flatten() {
        let name = path.strip_prefix(&saved).unwrap().display();
        write(&scratch, &format!("served/{name}"), fs::read(&path).unwrap());
    }
    write(&scratch, "served/test/cache-1.arrow", "computed from the data");
    let hub = Hub::serve(&scratch.path("served"));
    (scratch, hub)
}

#[test]
fn predict_answers_a_hub_dataset_and_skips_the_caches_of_a_saved_one() {
    let (scratch, hub) = serve_saved();
    let model = with_tokenizer("qwen2").unwrap();
    let predict = |flags: &str| {
        let mut command = trainer(&scratch.path(""));
        command.args(["predict", "--adapter"]).arg(model.path());
        let usual = "--device cpu --max-new-tokens 1 --output o.jsonl --prompt-format {text}";
        command.args(usual.split(' ')).args(flags.split(' '));
        hub.client(command)
    };
    let asked = |flags| {
        assert!(!expect_status(&mut predict(flags), 0).contains("leaves out"));
        let text = |line: &str| line.parse::<Value>().unwrap()["text"].take();
        Value::from_iter(fs::read_to_string(scratch.path("o.jsonl")).unwrap().lines().map(text))
    };
    assert_eq!(asked("--input owner/set"), json!(["x", "y", "z"]));
    assert_eq!(asked("--input owner/set --split train[1:3]"), json!(["b", "c"]));
    hub.requests();
    expect_refusal(&mut predict("--input served/tset"), "cannot open the data");
    expect_refusal(&mut predict("--input served --split test"), "need a Hub name");
    assert!(hub.requests().is_empty());
}

#[test]
fn files_that_are_left_out_are_noted() {
    let scratch = Scratch::new();
    write_dataset(&scratch, "set", "a.jsonl b.jsonl.xz", "");
    let printed = |flags: &str| expect_status(&mut offline(&scratch, flags), 0);
    for key in ["dataset_name", "train_file"] {
        assert!(printed(&format!("--{key} set")).contains("b.jsonl.xz is left out"));
    }
}
