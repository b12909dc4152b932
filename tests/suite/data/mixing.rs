//! Several training sets, mixed by weight or sample count.

use itertools::Itertools;

use super::*;

/// Holds `a.jsonl` with 12 records and `b.jsonl` with 3. Each record's first token is its own.
fn two_sets() -> Folder {
    let folder = Folder::new();
    for (name, ids) in [("a.jsonl", 0..12), ("b.jsonl", 100..103)] {
        let records = ids.map(|id| json!({"input_ids": [id, 1], "labels": [-100, 1]}));
        folder.write(name, json_lines(&Vec::from_iter(records)));
    }
    folder
}

fn firsts(dataset: &Dataset) -> Vec<u32> {
    sequences(dataset).iter().map(|(ids, _)| ids[0]).collect()
}

fn epoch(folder: &Folder, flags: &str) -> Vec<u32> {
    firsts(&folder.prepare(flags).unwrap().train.unwrap())
}

/// For each set, how often its records come, from the rarest up.
fn repeats(ids: &[u32]) -> [Vec<usize>; 2] {
    [false, true].map(|of_b| {
        ids.iter().filter(|&&id| (id >= 100) == of_b).counts().into_values().sorted().collect()
    })
}

#[test]
fn sets_take_turns_as_llama_factory_has_them() {
    let folder = two_sets();
    folder.write(
        "dataset_info.json",
        r#"{"a": {"file_name": "a.jsonl"}, "b": {"file_name": "b.jsonl"}}"#,
    );
    for sets in ["--dataset_dir @ --dataset a,b", "--train_file @/a.jsonl @/b.jsonl"] {
        let mixed = |flags| epoch(&folder, &format!("{sets} --mix_strategy interleave_{flags}"));
        assert_eq!(mixed("under"), [0, 100, 1, 101, 2, 102]);
        assert_eq!(mixed("once"), [0, 100, 1, 101, 2, 102, 3, 4, 5, 6, 7, 8, 9, 10, 11]);
        assert_eq!(repeats(&mixed("over")), [vec![1; 12], vec![4; 3]]);
        assert_eq!(repeats(&mixed("under --interleave_probs 0.75,0.25")), [vec![1; 9], vec![1; 3]]);
        assert_eq!(
            repeats(&mixed("over --interleave_probs 0.9,0.1")),
            [[&[2; 9][..], &[3; 3]].concat(), vec![1; 3]]
        );
        assert_eq!(mixed("over --max_train_samples 4"), [0, 100, 1, 101]);
    }
    let flags =
        "--train_file @/a.jsonl @/b.jsonl --mix_strategy interleave_over --interleave_probs";
    assert_refused(folder.prepare(&format!("{flags} 1")), &["1 shares for 2"]);
    assert_refused(folder.prepare(&format!("{flags} 1e-12,1")), &["limit of 20 million"]);
}

#[test]
fn weights_divide_an_epoch_and_num_samples_sizes_a_set() {
    let folder = two_sets();
    let items = |key: &str, [a, b]: [u32; 2]| {
        format!(
            "--datasets {}",
            json!([{"path": "@/a.jsonl", key: a}, {"path": "@/b.jsonl", key: b}])
        )
    };
    let weighted = folder.prepare(&items("weight", [8, 7])).unwrap();
    assert_eq!(repeats(&firsts(&weighted.train.unwrap())), [vec![1; 8], vec![2, 2, 3]]);
    assert!(weighted.tally.to_string().contains("b.jsonl: 7 an epoch (46.7%) from 3 records"));

    let sampled =
        |seed| epoch(&folder, &format!("{} --data_seed {seed}", items("num_samples", [4, 7])));
    assert_eq!(repeats(&sampled(0)), [vec![1; 4], vec![2, 2, 3]]);
    assert_eq!(sampled(0), sampled(0));
    assert_eq!((0..20).flat_map(sampled).unique().count(), 15, "any record can be drawn");

    let one_weight = json!([{"path": "@/a.jsonl", "weight": 1}, "@/b.jsonl"]);
    assert_refused(folder.prepare(&format!("--datasets {one_weight}")), &["1 of the 2"]);
}

#[test]
fn a_repeated_record_is_never_both_trained_and_held_out() {
    let folder = two_sets();
    let item = json!({"path": "@/a.jsonl", "num_samples": 60});
    let prepared = folder.prepare(&format!("--datasets {item} --val_size 4")).unwrap();
    let train = firsts(&prepared.train.unwrap());
    assert_eq!(repeats(&train)[0], [7; 8]);
    assert!(firsts(&prepared.eval.unwrap()).iter().all(|held| !train.contains(held)));
}

#[test]
fn a_row_that_two_sets_take_is_held_out_of_both() {
    let folder = Folder::new();
    let rows = (0..12).map(|id| json!({"input_ids": [id, 1], "labels": [-100, 1]}));
    // All on one line, which therefore tells no row from another.
    folder.write("a.json", Value::from_iter(rows).to_string());
    for (first, second, twice) in
        [("", "", 0..12), ("[:8]", "[5:]", 5..8), ("[:6]", "[6:]", 0..0), ("[4:]", "", 4..12)]
    {
        let sets = [("@/a.json", first), ("@/./a.json", second)]
            .map(|(path, rows)| json!({"path": path, "split": format!("train{rows}")}));
        for (seed, size) in (0..8).cartesian_product(["3", "0.25"]) {
            let flags = format!("--datasets {} --val_size {size} --seed {seed}", json!(sets));
            let Prepared { train, eval, tally, .. } = folder.prepare(&flags).unwrap();
            let [train, eval] = [train, eval].map(|set| firsts(&set.unwrap()));
            assert!(eval.iter().all(|held| !train.contains(held)), "{flags}");
            assert_eq!(eval.iter().unique().count(), 3, "{flags}");
            let all = train.iter().chain(&eval).copied().sorted();
            assert!(all.eq((0..12).chain(twice.clone()).sorted()), "{flags}");
            let records = tally.train_records.unwrap();
            assert_eq!([records.used, records.held_out], [train, eval].map(|it| it.len() as u64));
        }
    }
}

#[test]
fn slices_of_one_file_serve_two_roles() {
    let folder = two_sets();
    let flags = "--dataset_name @/a.jsonl --dataset_train_split train[:75%] --dataset_test_split train[-3:] --train_file @/b.jsonl";
    let prepared = folder.prepare(flags).unwrap();
    assert_eq!(firsts(&prepared.train.unwrap()), [100, 101, 102, 0, 1, 2, 3, 4, 5, 6, 7, 8]);
    let eval = prepared.eval.unwrap();
    assert_eq!((firsts(&eval), eval.origin(0).line), (vec![9, 10, 11], 10));
    assert_refused(folder.prepare("--dataset_name @/a.jsonl --do_eval"), &["`val_size`"]);
    assert_refused(folder.prepare("--dataset_name @/a.jsonl --split train[12:]"), &["no records"]);
}

#[test]
fn the_saved_arguments_give_the_same_sources() {
    let folder = two_sets();
    let plan = folder.plan(
        "--dataset_name a/b --dataset_config c --split train[:9] --do_eval --prompt_format {a}",
    );
    let saved = folder.write("saved.json", plan.to_json());
    assert_eq!(Plan::from_flags([saved.to_str().unwrap()]).unwrap().data, plan.data);
    for (flags, expected) in [
        (
            r#"--datasets [{"path":"a","splitt":"b"}]"#,
            r#"item 1: unknown field "splitt"; did you mean "split"?"#,
        ),
        (r#"--datasets [{"path":"a","weight":0}]"#, "weight must be a number above 0"),
        (r#"--datasets [{"name":"a"}]"#, "path is missing"),
        ("--dataset_name a --split train[:101%]", "beyond 100%"),
        ("--dataset_name a --split train[5]", "must be like"),
        ("--train_file a --split test", "goes with dataset_name"),
        ("--interleave_probs 0.5,0.5", "needs mix_strategy"),
    ] {
        let error = Plan::from_flags(flags.split(' ')).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn max_train_samples_may_end_inside_a_set_that_is_repeated() {
    let sets = json!([{"path": "@/b.jsonl", "num_samples": 6}, "@/a.jsonl"]);
    let first = |most| epoch(&two_sets(), &format!("--datasets {sets} --max_train_samples {most}"));
    assert_eq!(first(2), [100, 101]);
    assert_eq!(first(7), [100, 101, 102, 100, 101, 102, 0]);
}
