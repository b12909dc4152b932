//! Files in the less common forms that pyarrow and PyTorch write.

use serde_json::json;
use trainer::model::checkpoint::TensorFiles;

use super::{check, dumped, write};
use crate::runs::Scratch;
use crate::support::fixture;

#[test]
fn the_nulls_that_parquet_pads_a_call_with_are_not_trained() {
    let (scratch, case) = (Scratch::new(), fixture("inputs/parquet-null-padding"));
    let flags = format!("--train_file {}", case.join("data.parquet").display());
    let examples = dumped(check(&scratch, &case.join("model"), &flags));
    let record = |name: &str, field: &str, description: &str, value: &str| {
        let parameters = json!({"type": "object", "properties": {field: {"type": "string"}}, "required": [field]});
        let call =
            json!({"type": "function", "function": {"name": name, "arguments": {field: value}}});
        json!({
            "tools": [{"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}],
            "messages": [
                {"role": "user", "content": format!("Look up {value}.")},
                {"role": "assistant", "content": "", "tool_calls": [call]},
            ],
        })
    };
    let records =
        [record("tides", "port", "By port", "Brest"), record("wind", "area", "By area", "Sole")];
    write(&scratch, "data.json", json!(records).to_string());
    assert_eq!(examples, dumped(check(&scratch, &case.join("model"), "--train_file data.json")));
}

#[test]
fn every_binary_pickle_protocol_is_read() {
    for protocol in [1, 4, 5] {
        let file =
            TensorFiles::open_file(&fixture(&format!("inputs/protocol-{protocol}.bin"))).unwrap();
        let read = |name| file.get(name).unwrap().all_floats().unwrap();
        assert_eq!(Vec::from_iter(file.names()), ["bias", "weight"]);
        assert_eq!(
            (read("weight"), read("bias")),
            (vec![0.0, 2.0, 4.0, 1.0, 3.0, 5.0], vec![0.5, 1.5])
        );
    }
}
