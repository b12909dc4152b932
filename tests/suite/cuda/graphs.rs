//! Passes that are replayed as graphs.

use serde_json::json;

use super::{Run, SHORT};
use crate::runs::{Scratch, final_bytes};

/// Steps of two records of 20 to 31 tokens. Lengths differ within a bucket, and the pairs of the
/// second half share a prefix.
fn flags(scratch: &Scratch, more: &str) -> String {
    let record = |number: u32| {
        let shared = if number < 8 { 0 } else { 9 + number / 2 % 2 };
        let id = |at| (at * 7 + if at < shared { 0 } else { number + 1 }) % 50;
        let ids = Vec::from_iter((0..20 + number * 5 % 12).map(id));
        format!("{}\n", json!({ "input_ids": ids, "labels": ids }))
    };
    std::fs::write(scratch.path("mixed.jsonl"), String::from_iter((0..16).map(record))).unwrap();
    format!(
        "{SHORT} --train_file mixed.jsonl --shuffle false --num_train_epochs 1 \
         --learning_rate 1e-2 {more}"
    )
}

fn compare(more: &str) {
    let scratch = Scratch::new();
    let flags = flags(&scratch, more);
    let replayed = Run::new(&scratch, "replayed", &flags);
    let direct = Run::with(&scratch, "direct", &flags, &[("TRAINER_CUDA_GRAPHS", "0")]);
    assert_eq!(final_bytes(&replayed.output), final_bytes(&direct.output));
    assert!(!replayed.log.contains("CUDA graph"), "{}", replayed.log);
    crate::support::needs_simulator!();
    assert!(replayed.launches_of("sum_rows") > 0, "no prefix was shared");
    assert_eq!(replayed.count("launches"), direct.count("launches"));
    assert_eq!(direct.count("graph_launches"), 0);
    // A forward and a backward graph for each of the eight steps but the first of each of four buckets.
    assert_eq!(replayed.count("graph_launches"), 8);
}

#[test]
fn replayed_passes_give_the_bits_of_direct_ones() {
    compare("--lora_dropout 0.1");
}

#[test]
fn so_do_those_of_dora_with_recomputed_layers() {
    compare("--use_dora true --gradient_checkpointing always --fp16 true");
}

#[test]
fn so_do_those_of_linear_attention() {
    let model = crate::support::fixture("models/qwen3.5");
    compare(&format!("--model_name_or_path {} --bf16 true", model.display()));
}

#[test]
fn a_driver_that_refuses_graphs_costs_one_warning() {
    crate::support::needs_simulator!();
    let scratch = Scratch::new();
    let flags = flags(&scratch, "--max_steps 4");
    let replayed = Run::new(&scratch, "replayed", &flags);
    let refused = Run::with(&scratch, "refused", &flags, &[("GPU_SIM_NO_GRAPHS", "1")]);
    assert_eq!(refused.log.matches("cannot make a CUDA graph").count(), 1, "{}", refused.log);
    assert_eq!(final_bytes(&replayed.output), final_bytes(&refused.output));
}

#[test]
fn graphs_stay_within_their_allowance_of_memory() {
    crate::support::needs_simulator!();
    let scratch = Scratch::new();
    let flags = flags(&scratch, "");
    let launches =
        |name, variable| Run::with(&scratch, name, &flags, &[variable]).count("graph_launches");
    // Two graphs are made, and the later buckets get none.
    assert!((2..8).contains(&launches("large", ("GPU_SIM_GRAPH_BYTES", "40000000"))));
    assert_eq!(launches("old", ("GPU_SIM_DRIVER", "12.2")), 0);
}
