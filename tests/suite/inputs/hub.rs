//! A Hub that fails, lies, stalls or moves on.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

use tempfile::TempDir;

use super::stand_in::{Hub, MODEL, Reply, Request, TOKEN, commit, etag};
use super::{TWO_STEPS, check, dumped, expect_refusal, write};
use crate::model::support::{edit_tensors, patch, with_tokenizer};
use crate::runs::*;
use crate::support::{repository, trainer};

const TEMPLATE: &str = "chat_template.jinja";
const WEIGHTS: &str = "model.safetensors";

/// A model whose template is a file of its own, so that a run without that file is a wrong one.
struct Site {
    model: TempDir,
    hub: Hub,
    scratch: Scratch,
}

impl Site {
    fn new() -> Self {
        let model = with_tokenizer("llama3").unwrap();
        let settings = model.path().join("tokenizer_config.json");
        let mut all = json(&settings);
        let template = all.as_object_mut().unwrap().remove("chat_template").unwrap();
        fs::write(model.path().join(TEMPLATE), template.as_str().unwrap()).unwrap();
        fs::write(settings, all.to_string()).unwrap();
        let scratch = Scratch::new();
        write(&scratch, "data.jsonl", r#"{"instruction": "Hi", "output": "Hello"}"#);
        Self { hub: Hub::serve(model.path()), model, scratch }
    }

    fn check(&self) -> Command {
        self.hub.client(check(&self.scratch, Path::new(MODEL), "--train_file data.jsonl"))
    }

    fn train(&self, output: &str, flags: &str) -> Command {
        let flags =
            format!("--model_name_or_path {MODEL} --train_file data.jsonl {TWO_STEPS} {flags}");
        self.hub.client(self.scratch.command(output, &flags))
    }

    #[track_caller]
    fn assert_right_template(&self) {
        let local = check(&self.scratch, self.model.path(), "--train_file data.jsonl");
        assert_eq!(dumped(self.check()), dumped(local));
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.scratch.path("hf/hub/models--owner--model").join(path)
    }

    fn snapshot(&self, name: &str) -> PathBuf {
        self.cached("snapshots").join(commit(0)).join(name)
    }

    fn content(&self, name: &str) -> Vec<u8> {
        fs::read(self.model.path().join(name)).unwrap()
    }

    /// Plants `fault` for the first `times` requests that it `hits`.
    fn plant(&self, mut times: usize, hits: fn(&Request) -> bool, fault: fn(Reply) -> Reply) {
        self.hub.plant(move |request, reply| {
            let fails = hits(request) && times > 0;
            times -= usize::from(fails);
            if fails { fault(reply) } else { reply }
        });
    }
}

fn asks_for_template(request: &Request) -> bool {
    request.is("HEAD", TEMPLATE)
}

fn gets_template(request: &Request) -> bool {
    request.is("GET", TEMPLATE)
}

fn gets_weights(request: &Request) -> bool {
    request.path.starts_with("/storage") && request.method == "GET"
}

#[test]
fn no_failure_is_taken_for_the_file_or_for_its_absence() {
    type Planted = (fn(&Request) -> bool, fn(Reply) -> Reply);
    let lasting: [Planted; 4] = [
        (gets_template, |_| Reply::failure(503)),
        (gets_template, |_| Reply::failure(404)),
        (asks_for_template, |_| Reply::failure(500)),
        (asks_for_template, |_| Reply::new(200, "<html>Sign in to this network</html>")),
    ];
    // Side by side, since each waits through all its retries.
    let outlast = |(hits, fault): Planted| {
        let (site, began) = (Site::new(), Instant::now());
        site.plant(usize::MAX, hits, fault);
        let said = expect_refusal(&mut site.check(), TEMPLATE);
        // `Retry-After: 0` does not shorten them.
        assert!(!said.contains("try again") || began.elapsed().as_secs() >= 15);
        assert!(!site.snapshot(TEMPLATE).exists());
        site.hub.mend();
        site.assert_right_template();
    };
    std::thread::scope(|scope| {
        for planted in lasting {
            scope.spawn(move || outlast(planted));
        }
    });
    let passing: [Planted; 5] = [
        (asks_for_template, |_| Reply::failure(404)),
        (asks_for_template, |_| Reply::default()),
        (gets_template, |reply| Reply { body: reply.body.to_ascii_uppercase(), ..reply }),
        (gets_template, |reply| Reply { body: reply.body.repeat(2), ..reply }),
        (gets_template, |reply| Reply { body: reply.body[..9].into(), ..reply }),
    ];
    for (hits, fault) in passing {
        let site = Site::new();
        site.plant(1, hits, fault);
        site.assert_right_template();
    }
}

#[test]
fn a_mirror_that_signs_no_404_serves_and_leaves_no_note() {
    let site = Site::new();
    site.hub.plant(|request, reply| {
        if reply.status == 404 || request.path.starts_with("/api") {
            Reply::failure(404)
        } else {
            reply
        }
    });
    site.assert_right_template();
    assert!(!site.cached(".no_exist").exists());
}

#[test]
fn a_template_whose_absence_is_unconfirmed_is_not_replaced_by_plain() {
    const DOUBT: &str = "has not confirmed that it has no chat_template.jinja";
    let site = Site::new();
    site.hub.plant(|request, reply| {
        let is_filtered = request.path.starts_with("/api") || request.path.ends_with(".jinja");
        if is_filtered || reply.status == 404 { Reply::failure(404) } else { reply }
    });
    expect_refusal(&mut site.check(), DOUBT);
    write(&site.scratch, "ids.jsonl", r#"{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}"#);
    write(&site.scratch, "text.jsonl", r#"{"text": "Hello there"}"#);
    for flags in
        ["--template plain", "--train_file ids.jsonl", "--stage pt --train_file text.jsonl"]
    {
        expect_status(site.check().args(flags.split(' ')), 0);
    }

    let note = format!("hf/hub/models--owner--model/.no_exist/{}/{TEMPLATE}", commit(0));
    write(&site.scratch, &note, "");
    site.plant(usize::MAX, asks_for_template, |_| Reply::failure(503));
    expect_refusal(&mut site.check(), DOUBT);
    expect_refusal(site.check().env("HF_HUB_OFFLINE", "1"), DOUBT);

    site.hub.mend();
    fs::remove_file(site.model.path().join(TEMPLATE)).unwrap();
    assert!(expect_status(&mut site.check(), 0).contains("no chat format of its own"));
    expect_status(site.check().env("HF_HUB_OFFLINE", "1"), 0);
}

#[test]
fn a_cached_complaint_is_known_whatever_its_keys() {
    let site = Site::new();
    site.assert_right_template();
    for body in [r#"{"message":"Service Unavailable"}"#, r#"{"code":503}"#, "{}", "<html>{{ x }}"] {
        let names = ["tokenizer_config.json", "tokenizer.json", "config.json", TEMPLATE];
        names.iter().for_each(|name| fs::write(site.snapshot(name), body).unwrap());
        site.assert_right_template();
        for name in names {
            assert!(fs::read(site.snapshot(name)).unwrap() == site.content(name), "{name}: {body}");
        }
    }
}

#[test]
fn a_cache_that_was_spoiled_heals_and_an_edit_stays() {
    let site = Site::new();
    site.assert_right_template();
    fs::write(site.snapshot(TEMPLATE), "<html>503</html>").unwrap();
    expect_refusal(site.check().env("HF_HUB_OFFLINE", "1"), TEMPLATE);
    site.assert_right_template();

    fs::remove_file(site.snapshot(TEMPLATE)).unwrap();
    fs::write(site.cached(".no_exist").join(commit(0)).join(TEMPLATE), "").unwrap();
    patch(&site.snapshot("config.json"), serde_json::json!({"mine": 1})).unwrap();
    site.assert_right_template();
    assert_eq!(json(&site.snapshot("config.json"))["mine"], 1);
}

#[test]
fn the_pause_that_the_hub_asks_for_is_kept() {
    let pauses: [fn(Reply) -> Reply; 3] = [
        |reply| reply.with("Retry-After", 1),
        |reply| reply.with("RateLimit", "\"resolvers\";r=0;t=1"),
        |reply| {
            let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(2));
            reply.with("Retry-After", date)
        },
    ];
    let (site, (times, asked)) = (Site::new(), mpsc::channel());
    let mut pauses = pauses.into_iter();
    site.hub.plant(move |request, reply| {
        let pause = gets_template(request).then(|| {
            times.send(Instant::now()).unwrap();
            pauses.next()
        });
        pause.flatten().map_or(reply, |pause| pause(Reply::new(429, "")))
    });
    site.assert_right_template();
    let asked = Vec::from_iter(asked.try_iter());
    assert!(asked.len() == 4 && asked.windows(2).all(|two| (two[1] - two[0]).as_secs_f64() > 0.9));

    let site = Site::new();
    site.plant(1, gets_template, |_| Reply::new(429, "").with("Retry-After", 86_400));
    expect_refusal(&mut site.check(), "try again in 86400 s");
}

#[test]
fn a_cut_or_stalled_download_goes_on_where_it_stopped() {
    let offsets = |site: &Site| {
        Vec::from_iter(site.hub.requests().into_iter().filter(gets_weights).map(|it| it.offset))
    };
    // More cuts than there are retries, since each try gets further.
    let site = Site::new();
    site.plant(8, gets_weights, |reply| Reply { cut: Some(1000), ..reply });
    expect_status(&mut site.train("out", ""), 0);
    assert_eq!(offsets(&site), Vec::from_iter((0..=8000).step_by(1000)));
    assert!(fs::read(site.snapshot(WEIGHTS)).unwrap() == site.content(WEIGHTS));

    let site = Site::new();
    site.plant(1, gets_weights, |reply| Reply { cut: Some(500), stalls: true, ..reply });
    expect_status(site.train("out", "").env("HF_HUB_DOWNLOAD_TIMEOUT", "1"), 0);
    assert_eq!(offsets(&site), [0, 500]);

    // What a killed run left is used if it is right, and a server may ignore the range.
    let weights = site.content(WEIGHTS);
    let blob = site.cached("blobs").join(etag(WEIGHTS, &weights));
    for (left, ranges, expected) in [
        (&weights[..700], true, &[700][..]),
        (&[7; 700], true, &[700, 0]),
        (&[7; 700], false, &[700]),
    ] {
        let whole = weights.clone();
        site.hub.plant(move |request, reply| {
            if gets_weights(request) && !ranges { Reply::new(200, whole.clone()) } else { reply }
        });
        fs::remove_file(&blob).unwrap();
        fs::write(blob.with_extension("incomplete"), left).unwrap();
        expect_status(&mut site.train("out", ""), 0);
        assert_eq!(offsets(&site), expected);
        assert!(fs::read(&blob).unwrap() == weights);
    }
}

#[test]
fn a_lock_is_waited_for_while_its_download_grows() {
    for grows in [true, false] {
        let site = Site::new();
        let content = site.content(TEMPLATE);
        let tag = etag(TEMPLATE, &content);
        let lock =
            write(&site.scratch, &format!("hf/hub/.locks/models--owner--model/{tag}.lock"), "");
        let lock = File::open(lock).unwrap();
        lock.lock().unwrap();
        let mut command = site.check();
        // It gives up on a holder after three of these.
        command.env("HF_HUB_DOWNLOAD_TIMEOUT", "0.4").stdout(Stdio::null());
        let mut run = command.spawn().unwrap();
        if grows {
            let draft = format!("hf/hub/models--owner--model/blobs/{tag}.1a2b3c4d.incomplete");
            let draft = write(&site.scratch, &draft, "");
            let mut file = File::create(&draft).unwrap();
            for piece in content.chunks(content.len().div_ceil(30)) {
                std::thread::sleep(Duration::from_millis(100));
                file.write_all(piece).unwrap();
            }
            fs::rename(draft, site.cached("blobs").join(tag)).unwrap();
            lock.unlock().unwrap();
        }
        assert!(run.wait().unwrap().success());
        assert_eq!(site.hub.requests().iter().any(gets_template), !grows);
        assert_eq!(fs::read(site.snapshot(TEMPLATE)).unwrap(), content);
    }
}

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_hub() {
    let site = Site::new();
    let other = Hub::serve(site.model.path());
    let address = other.endpoint.clone();
    site.hub.plant(move |request, reply| {
        let Some((_, file)) = request.path.split_once("/resolve/") else { return reply };
        // As for a file in Xet, which is also served whole.
        let redirect = Reply::new(307, "").with("X-Xet-Hash", "0".repeat(64));
        redirect.with("Location", format!("{address}/storage/x/y/{file}"))
    });
    expect_status(site.train("out", "").env("HF_HUB_DISABLE_XET", "1"), 0);
    assert_eq!(fs::read(site.snapshot(TEMPLATE)).unwrap(), site.content(TEMPLATE));
    let elsewhere = other.requests();
    assert!(elsewhere.iter().any(gets_weights) && elsewhere.iter().all(|it| !it.has_token));

    let site = Site::new();
    site.hub.plant(|request, _| Reply::new(302, "").with("Location", &request.path));
    expect_refusal(&mut site.check(), "redirects in a circle");
}

#[test]
fn diagnostics_show_requests_only_when_asked_and_never_a_secret() {
    let token = format!("hf_{}", "aB".repeat(17));
    let stderr = |flags: &str, rust_log: &str| {
        let site = Site::new();
        let error = format!("bad {token}");
        let mut failed = false;
        site.hub.plant(move |request, reply| {
            if !std::mem::replace(&mut failed, true) {
                Reply::failure(500).with("X-Error-Message", &error)
            } else if request.is("GET", TEMPLATE) {
                let path = format!("/storage/x/y/{}/{TEMPLATE}?Signature=secret", commit(0));
                Reply::new(302, "").with("Location", path)
            } else if request.path.contains('?') {
                Reply::new(403, "")
            } else {
                reply
            }
        });
        let mut command = site.check();
        command.args(flags.split_whitespace()).env("RUST_LOG", rust_log);
        command.env("HF_ENDPOINT", site.hub.endpoint.replace("//", "//me:secret@"));
        String::from_utf8(command.output().unwrap().stderr).unwrap()
    };
    let request = "/owner/model/resolve/main/config.json";
    for text in [stderr("--log_level debug", ""), stderr("--log_level error", "trace")] {
        for words in [request, "status=500", "status=403", "time.busy", "bad <hidden>"] {
            assert!(text.contains(words), "{words} not in {text}");
        }
        assert!(["secret", TOKEN, &token].iter().all(|secret| !text.contains(secret)), "{text}");
    }
    let text = stderr("--log_level info", "");
    assert!(text.contains("trying again") && !text.contains(request), "{text}");
    assert!(stderr("", "").starts_with("error: "));
    assert!(stderr("", "trainer=loud").starts_with("note: RUST_LOG is ignored"));
}

#[test]
fn a_revision_that_does_not_exist_is_named() {
    let site = Site::new();
    for revision in ["v9", "refs/pr/9", &commit(9)] {
        let words = format!("no revision \"{revision}\"");
        expect_refusal(site.check().args(["--model_revision", revision]), &words);
    }
    expect_refusal(site.check().args(["--model_revision", "../x"]), "no branch, tag or commit");
}

#[test]
fn an_adapter_keeps_to_the_commit_that_it_was_trained_on() {
    let site = Site::new();
    expect_status(&mut site.train("out", ""), 0);
    let revision =
        |output| json(&site.scratch.path(output).join("adapter_config.json"))["revision"].take();
    assert_eq!(revision("out"), commit(0));
    let expected = final_bytes(&site.scratch.path("out"));

    // The new `main` would fail to load.
    let newer = with_tokenizer("llama3").unwrap();
    edit_tensors(&newer.path().join(WEIGHTS), |all| drop(all.pop_first())).unwrap();
    site.hub.push(newer.path());
    fs::remove_dir_all(site.scratch.path("hf")).unwrap();
    expect_refusal(&mut site.train("fresh", ""), "is missing");

    for words in [
        "chat --adapter out --prompt Hi --max-new-tokens 1 --device cpu",
        "merge --adapter out --output merged",
        "merge --adapter out --output named --model owner/model",
    ] {
        expect_status(site.hub.client(trainer(&site.scratch.path(""))).args(words.split(' ')), 0);
    }
    expect_status(&mut site.train("more", "--adapter_name_or_path out"), 0);
    assert_eq!(revision("more"), commit(0));
    expect_status(&mut site.train("again", "--resume_from_checkpoint out/checkpoint-1"), 0);
    assert_eq!(final_bytes(&site.scratch.path("again")), expected);
    assert!(expect_status(&mut site.train("out", ""), 0).contains("finished"));
}

#[test]
#[ignore = "needs TRAINER_PYTHON"]
fn huggingface_hub_and_we_use_each_others_cache() {
    let python = |site: &Site, offline: &str| {
        let mut command =
            site.hub.client(Command::new(std::env::var_os("TRAINER_PYTHON").unwrap()));
        command.env("HF_HOME", site.scratch.path("hf")).env("HF_HUB_OFFLINE", offline);
        command.arg(repository("tests/python/hub_cache.py")).arg(MODEL);
        command.args(["config.json", "tokenizer.json", "tokenizer_config.json", TEMPLATE, WEIGHTS]);
        expect_status(&mut command, 0);
    };
    let site = Site::new();
    expect_status(&mut site.train("out", ""), 0);
    python(&site, "1");
    let site = Site::new();
    python(&site, "0");
    site.hub.requests();
    expect_status(&mut site.train("out", ""), 0);
    let fetched = site.hub.requests().into_iter().filter(|it| it.method == "GET");
    assert!(fetched.into_iter().all(|it| it.is("GET", "generation_config.json")));
}
