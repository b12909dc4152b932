//! Models by Hub name, from a stand-in Hub on this machine.

use std::path::Path;
use std::process::Output;

use anyhow::Result;

use super::merge::assert_ends;
use super::support::*;
use crate::inputs::stand_in::{Hub, Reply, commit};
use crate::support::trainer;

impl Hub {
    /// Merges the adapter of the case `name` into `model`, with a cache that lasts in `scratch`.
    fn merge(
        &self,
        scratch: &Path,
        name: &str,
        model: &str,
        env: &[(&str, &str)],
    ) -> Result<Output> {
        let mut command = self.client(trainer(scratch));
        command.envs(env.iter().copied());
        command.args(["merge", "--model", model, "--adapter"]).arg(case(name).join("adapter"));
        Ok(command.arg("--output").arg(tempfile::tempdir_in(scratch)?.keep()).output()?)
    }

    /// The files that were fetched since the last look, by name.
    fn downloads(&self) -> Vec<String> {
        let fetched = self.requests().into_iter().filter(|request| request.method == "GET");
        let name = |path: &str| Some(path.split_once("/resolve/")?.1.split_once('/')?.1.into());
        let mut names: Vec<_> = fetched.filter_map(|request| name(&request.path)).collect();
        names.sort();
        names
    }
}

#[test]
fn one_weight_format_is_fetched_and_a_second_start_asks_for_nothing() -> Result<()> {
    let (scratch, repository) = (tempfile::tempdir()?, copy(&case("glm4"))?);
    std::fs::write(repository.path().join("pytorch_model.bin"), "the same weights again")?;
    std::fs::write(repository.path().join("modeling_chatglm.py"), "from .kernels import f\n")?;
    std::fs::write(repository.path().join("kernels.py"), "def f(): pass\n")?;
    let hub = Hub::serve(repository.path());
    assert_ends(&hub.merge(scratch.path(), "glm4", "owner/model", &[])?, 0, "Wrote");
    let mut expected =
        ["config.json", "modeling_chatglm.py", "kernels.py"].map(String::from).to_vec();
    expected.push("model.safetensors.index.json".into());
    expected.extend((1..=3).map(|shard| format!("model-0000{shard}-of-00003.safetensors")));
    let last = expected[expected.len() - 1].clone();
    expected.sort();
    assert_eq!(hub.downloads(), expected);
    let snapshot = scratch.path().join("hf/hub/models--owner--model/snapshots").join(commit(0));
    assert!(snapshot.join("config.json").exists());

    assert_ends(&hub.merge(scratch.path(), "glm4", "owner/model", &[])?, 0, "Wrote");
    assert_eq!(hub.requests().len(), 0);

    // An interrupted download says what is lacking when offline, and goes on when online.
    std::fs::remove_file(snapshot.join(&last).canonicalize()?)?;
    for variable in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"] {
        let offline = hub.merge(scratch.path(), "glm4", "owner/model", &[(variable, "1")])?;
        assert_ends(&offline, 2, &last);
        assert_ends(&offline, 2, variable);
    }
    assert_eq!(hub.requests().len(), 0);
    assert_ends(&hub.merge(scratch.path(), "glm4", "owner/model", &[])?, 0, "Wrote");
    assert_eq!(hub.downloads(), [last]);
    Ok(())
}

#[test]
fn a_cache_from_another_program_serves_when_the_hub_is_down() -> Result<()> {
    let (scratch, repository) = (tempfile::tempdir()?, with_tokenizer("llama2")?);
    let hub = Hub::serve(repository.path());
    assert_ends(&hub.merge(scratch.path(), "llama2", "owner/model", &[])?, 0, "Wrote");
    std::fs::remove_dir_all(scratch.path().join("hf/hub/models--owner--model/.no_exist"))?;
    hub.plant(|_, _| Reply::default());
    assert_ends(&hub.merge(scratch.path(), "llama2", "owner/model", &[])?, 0, "Wrote");
    hub.plant(|_, _| Reply::failure(502));
    assert_ends(&hub.merge(scratch.path(), "llama2", "owner/other", &[])?, 2, "HF_ENDPOINT");
    Ok(())
}

#[test]
fn a_wrong_name_or_token_is_explained() -> Result<()> {
    let (scratch, hub) = (tempfile::tempdir()?, Hub::serve(&case("llama3")));
    for path in ["./models/llama", "/no/such/model", "llama", "models/meta/llama"] {
        assert_ends(&hub.merge(scratch.path(), "llama3", path, &[])?, 2, "there is no folder");
    }
    assert_eq!(hub.requests().len(), 0);
    let typo = hub.merge(scratch.path(), "llama3", "owner/modle", &[])?;
    assert_ends(&typo, 2, "there is no folder");
    assert_ends(&typo, 2, "check the name");
    let denied = hub.merge(scratch.path(), "llama3", "owner/model", &[("HF_TOKEN", "hf_wrong")])?;
    assert_ends(&denied, 2, "set HF_TOKEN");
    assert!(!format!("{denied:?}").contains("hf_wrong"));
    Ok(())
}

#[test]
fn an_image_and_text_model_comes_with_its_processors_settings() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let repository = copy(&case("gemma3"))?;
    std::fs::write(
        repository.path().join("processor_config.json"),
        r#"{"processor_class": "Any"}"#,
    )?;
    let hub = Hub::serve(repository.path());
    assert_ends(&hub.merge(scratch.path(), "gemma3", "owner/model", &[])?, 0, "Wrote");
    assert_eq!(hub.downloads(), ["config.json", "model.safetensors", "processor_config.json"]);
    Ok(())
}
