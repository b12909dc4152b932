//! Mutations of valid files, which may be refused but must neither panic nor take long.
//!
//! Each test tries the same few hundred. With `TRAINER_FUZZ_SECONDS` it tries new ones for that long.

use std::fs::{self, File};
use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use trainer::args::{Plan, reference};
use trainer::model::checkpoint::TensorFiles;
use trainer::text::Tokenizer;

use super::{torch_file, write};
use crate::runs::Scratch;
use crate::support::{fixture, repository};
use crate::text::tiny;

/// Numbers at the edges of their types, in the forms that the formats have.
const NUMBERS: [&[u8]; 8] = [
    b"\xff\xff\xff\xff\xff\xff\xff\xff\x7f",
    b"\x8a\x08\xff\xff\xff\xff\xff\xff\xff\x7f",
    b"J\xff\xff\xff\x7f",
    b"\xff\xff\xff\xff\x07",
    b"K\x00",
    b"\x00\x00\xc0\x7f",
    b"18446744073709551615",
    b"-1e308",
];

fn mutate(bytes: &mut Vec<u8>, donor: &[u8], random: &mut ChaCha8Rng) {
    let mut range = |length: usize, most: usize| {
        let start = random.random_range(0..=length);
        start..length.min(start + random.random_range(0..=most))
    };
    let (short, long, given) =
        (range(bytes.len(), 2), range(bytes.len(), 24), range(donor.len(), 48));
    match random.random_range(0..8) {
        0 | 1 => bytes[short].iter_mut().for_each(|byte| *byte ^= 1 << random.random_range(0..8)),
        2 | 3 => random.fill(&mut bytes[short]),
        4 => drop(bytes.splice(short, NUMBERS.choose(random).unwrap().iter().copied())),
        5 => drop(bytes.splice(short, donor[given].iter().copied())),
        6 => drop(bytes.splice(long, donor[given].iter().copied())),
        _ => drop(bytes.drain(long)),
    }
}

/// `read` says whether it took the input. One that it took may be mutated further.
fn fuzz(mut corpus: Vec<Vec<u8>>, mut read: impl FnMut(&[u8]) -> bool) {
    let seconds = std::env::var("TRAINER_FUZZ_SECONDS").ok().map(|it| it.parse::<u64>().unwrap());
    let mut random = ChaCha8Rng::seed_from_u64(if seconds.is_some() { rand::random() } else { 1 });
    assert!(corpus.iter().all(|seed| read(seed)), "a valid file is refused");
    let (began, seeds, mut tried, mut taken) = (Instant::now(), corpus.len(), 0, 0);
    while seconds.map_or(tried < 300, |seconds| began.elapsed().as_secs() < seconds) {
        let mut input = corpus.choose(&mut random).unwrap().clone();
        for _ in 0..random.random_range(1..=3) {
            mutate(&mut input, corpus.choose(&mut random).unwrap(), &mut random);
        }
        let start = Instant::now();
        let outcome = catch_unwind(AssertUnwindSafe(|| read(&input)));
        let in_time = start.elapsed().as_secs() < 10;
        assert!(outcome.is_ok() && in_time, "the input was b\"{}\"", input.escape_ascii());
        tried += 1;
        if outcome.is_ok_and(|took| took) {
            taken += 1;
            corpus.push(input);
            if corpus.len() > 8 * seeds {
                corpus.swap_remove(random.random_range(seeds..corpus.len()));
            }
        }
    }
    println!("{taken} of {tried} inputs were taken");
    assert!(0 < taken && taken < tried);
}

#[test]
fn pickles() {
    let pickle = |protocol| {
        let file = File::open(fixture(&format!("inputs/protocol-{protocol}.bin"))).unwrap();
        let (mut archive, mut bytes) = (zip::ZipArchive::new(file).unwrap(), Vec::new());
        archive
            .by_name(&format!("protocol-{protocol}/data.pkl"))
            .unwrap()
            .read_to_end(&mut bytes)
            .unwrap();
        bytes
    };
    let scratch = Scratch::new();
    let read = |file: &[u8]| {
        let Ok(file) = TensorFiles::open_file(&write(&scratch, "a.bin", file)) else {
            return false;
        };
        file.names().for_each(|name| drop(file.get(name).unwrap().all_floats()));
        file.fingerprint().is_ok() && file.content_hash().is_ok() && file.names().count() > 0
    };
    fuzz([1, 4, 5].map(pickle).into(), |pickle| read(&torch_file(pickle)));
    fuzz(vec![torch_file(&pickle(4))], read);
}

#[test]
fn sentencepiece_models() {
    let mut pieces = ["▁", "a", "b", "ab", "▁ab", "你"].map(|piece| (piece, tiny::NORMAL)).to_vec();
    pieces.push(("<u>", tiny::USER_DEFINED));
    // A character map from "a" to "b": the root, its child for that letter, and a leaf.
    let units = [0x60 << 10, 0x61 | 0x100 | 3 << 10, 1 << 31].map(u32::to_le_bytes);
    let map = [&[12, 0, 0, 0], units.as_flattened(), b"b\0"].concat();
    let normalizer = [&[0x1a, 2 + map.len() as u8, 0x12, map.len() as u8], &map[..]].concat();
    let corpus = [false, true].into_iter().flat_map(|unigram| {
        let whole = tiny::sentencepiece(unigram, &pieces);
        // Without the pieces for bytes, which would draw nearly all mutations.
        let bytes_at = whole.windows(6).position(|window| window == b"<0x00>").unwrap() - 4;
        let mut small = [&whole[..bytes_at], &whole[bytes_at + 256 * 17..]].concat();
        let fallback = small.len() - 7;
        small[fallback] = 0;
        [[&small[..], &normalizer].concat(), small, whole]
    });
    let scratch = Scratch::new();
    fuzz(corpus.collect(), |model| {
        write(&scratch, "tokenizer.model", model);
        let Ok(Some(tokenizer)) = Tokenizer::load(&scratch.path("")) else { return false };
        let ids = tokenizer.encode("  ab<u>a\0 你好é<s>  b\n").unwrap();
        tokenizer.plain_text(&ids).is_ok()
    });
}

#[test]
fn argument_files_and_flags() {
    let scratch = Scratch::new();
    let plan =
        |words: &[&str]| Plan::from_flags(words).map(|it| (it.to_string(), it.identity())).is_ok();
    let mut corpus = Vec::from_iter(
        ["smoke", "dpo"].map(|name| fs::read(repository(&format!("configs/{name}.json"))).unwrap()),
    );
    corpus.push(
        b"# mine\nseed: &s 3\ndata_seed: *s\nlora_target: [q_proj, 'v_proj']\nrun_name: |\n  a\n"
            .into(),
    );
    corpus.push(br#"{"deepspeed": {"train_batch_size": 16, "gradient_accumulation_steps": 2, "fp16": {"initial_scale_power": 16}}}"#.into());
    // With no ending, the text decides between JSON and YAML.
    fuzz(corpus, |text| plan(&["--config", write(&scratch, "arguments", text).to_str().unwrap()]));

    let schema = reference::schema();
    let keys = Vec::from_iter(schema["properties"].as_object().unwrap().keys());
    let values = [
        "0",
        "1",
        "0.5",
        "1e-300",
        "9223372036854775807",
        "true",
        "auto",
        "a,b",
        "{}",
        "1GiB",
        "é",
    ];
    let flags = keys.iter().flat_map(|key| values.map(|value| format!("--{key} {value} ")));
    let flags = flags.filter(|flag| plan(&Vec::from_iter(flag.split_whitespace())));
    fuzz(flags.map(String::into_bytes).collect(), |line| {
        plan(&Vec::from_iter(String::from_utf8_lossy(line).split_whitespace()))
    });
}

#[test]
fn parquet_files() {
    let scratch = Scratch::new();
    let flags = [("--train_file", "a.parquet"), ("--cache_dir", "cache")];
    let plan = Plan::from_flags(
        flags.map(|(key, name)| format!("{key}={}", scratch.path(name).display())),
    )
    .unwrap();
    let corpus = [1, 2]
        .map(|version| fs::read(fixture(&format!("inputs/nested-v{version}.parquet"))).unwrap());
    fuzz(corpus.into(), |file| {
        write(&scratch, "a.parquet", file);
        // The rows are no conversations, which is found once they have been read.
        let error = trainer::data::prepare(&plan, None, 320, &|_, _, _| {}).err();
        error.is_none_or(|error| !format!("{error:#}").contains("not a Parquet file"))
    });
}
