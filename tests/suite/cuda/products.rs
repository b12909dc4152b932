//! How cuBLASLt's algorithms are chosen.

use anyhow::Result;
use serde_json::Value;
use trainer::backend::op::{Linear, Parameter, Projection, Weight};
use trainer::backend::{DType, Device, Matrix, Op, Purpose, mix};

use crate::runs::{Scratch, expect_status, final_bytes, json};
use crate::support::{again, gpu, passed, role, simulated};

const INPUTS: usize = 48;
const OUTPUTS: usize = 64;
/// Their float32 outputs exceed the workspace of 1 MiB.
const MOST_TOKENS: usize = 4200;

/// A trained projection. Its three products have the tokens as rows (in place, and not) and as
/// depth (in place).
struct Layer {
    device: Device,
    weight: Parameter,
    /// `x`, `y`, `dy` and `dx`.
    activations: [Matrix; 4],
}

impl Layer {
    fn new(dtype: DType) -> Result<Self> {
        let mut device = gpu()?;
        let mut new = |rows, cols, dtype| device.allocate(Purpose::Activations, rows, cols, dtype);
        let (value, gradient) = (new(OUTPUTS, INPUTS, dtype)?, new(OUTPUTS, INPUTS, DType::F32)?);
        let y = new(MOST_TOKENS, OUTPUTS, DType::F32)?;
        let [x, dy, dx] = [INPUTS, OUTPUTS, INPUTS].map(|cols| new(MOST_TOKENS, cols, dtype));
        let weight = Parameter { value, gradient: Some(gradient) };
        Ok(Self { device, weight, activations: [x?, y, dy?, dx?] })
    }

    /// Every operand is random, times `size`.
    fn pass(&mut self, tokens: usize, size: f32) -> Result<[Matrix; 3]> {
        let [x, y, dy, dx] = self.activations.map(|all| all.top(tokens));
        let gradient = self.weight.gradient.unwrap();
        for (seed, operand) in [x, y, dy, self.weight.value, gradient].into_iter().enumerate() {
            let value = |at| size * mix((5 * at + seed) as u32) as i32 as f32 / i32::MAX as f32;
            self.device
                .upload_floats(operand, &Vec::from_iter((0..operand.elements()).map(value)))?;
        }
        let parts = [Projection { weight: Weight::Dense(self.weight), bias: None, adapter: None }];
        let linear = Linear::bare(x, &parts);
        self.device.run(Op::Linear { linear, y: Some(y), residual: Some(y) })?;
        self.device.run(Op::LinearBackward { linear, dy, dx: Some(dx) })?;
        Ok([y, dx, gradient])
    }
}

/// The role lists token counts. A pass on zeros comes before each, and is what gets timed, unless
/// the count has a `!`. Prints a hash of each count's results, in order of size.
fn print_hashes(role: &str) -> Result<()> {
    let mut lines = Vec::new();
    for dtype in [DType::Bf16, DType::F16, DType::F32] {
        let mut layer = Layer::new(dtype)?;
        for count in role.split(' ') {
            let tokens: usize = count.trim_end_matches('!').parse()?;
            if !count.ends_with('!') {
                layer.pass(tokens, 0.0)?;
            }
            let mut hasher = blake3::Hasher::new();
            for result in layer.pass(tokens, 1.0)? {
                hasher.update(bytemuck::cast_slice(&layer.device.download_floats(result)?));
            }
            lines.push(format!("{tokens:3} {dtype:?} {}\n", hasher.finalize()));
        }
    }
    lines.sort();
    eprint!("{}", lines.concat());
    Ok(())
}

/// Runs passes at the role's token counts, and never waits for them.
fn run_passes(role: &str) -> Result<()> {
    let mut layer = Layer::new(DType::Bf16)?;
    role.split(' ').try_for_each(|tokens| layer.pass(tokens.parse()?, 1.0).map(drop))
}

/// What the test's second run printed, and the simulator's statistics.
fn run(tokens: &str, algorithms: &str, least_flops: &str) -> (String, Value) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let variables = [("GPU_SIM_ALGORITHMS", algorithms), ("TRAINER_TUNE_FLOPS", least_flops)];
    let printed = passed(again(tokens, &variables).env("GPU_SIM_STATS", file.path()).output());
    (printed, json(file.path()))
}

/// Which algorithms a pass of `tokens` uses once its bucket is known, and how often.
fn chosen(tokens: usize, algorithms: &str, least_flops: &str) -> Vec<(usize, u64)> {
    let [before, after] = ["256".into(), format!("256 {tokens}")]
        .map(|tokens: String| run(&tokens, algorithms, least_flops).1);
    let uses = |of: &Value, index: usize| of["algorithms"][index.to_string()].as_u64().unwrap_or(0);
    let more = (0..8).map(|index| (index, uses(&after, index) - uses(&before, index)));
    more.filter(|&(_, uses)| uses > 0).collect()
}

#[test]
fn the_fastest_algorithm_with_the_first_ones_bits_is_chosen() -> Result<()> {
    crate::support::needs_simulator!(Ok(()));
    if let Some(role) = role() {
        return run_passes(&role);
    }
    let mixed = "plain:10,sliced:1,split:2,stream:3,plain:7,plain:8";
    assert_eq!(chosen(200, mixed, "0"), [(4, 3)]);
    // These products are too small to be worth timing.
    assert_eq!(chosen(200, mixed, ""), [(0, 3)]);
    assert_eq!(chosen(200, "plain:5,plain:6", "0"), [(0, 3)]);
    assert_eq!(chosen(200, "split:10,split:1,plain:1", "0"), [(0, 3)]);
    // This one splits its sums only where the tokens leave a part of a tile.
    assert_eq!(chosen(256, "plain:10,occasional:1", "0"), [(0, 1), (1, 2)]);
    assert_eq!(chosen(200, "plain:10,occasional:1", "0"), [(0, 3)]);
    // The fixed depths are whole runs of 16, and the token count need not be.
    assert_eq!(chosen(200, "plain:10,ragged:1,plain:7", "0"), [(1, 2), (2, 1)]);
    // Only the weight's gradient has an even number of columns whatever the tokens.
    assert_eq!(chosen(201, "plain:10,even:1", "0"), [(0, 2), (1, 1)]);
    Ok(())
}

#[test]
fn the_bits_depend_on_neither_timings_nor_the_order_of_token_counts() -> Result<()> {
    crate::support::needs_simulator!(Ok(()));
    if let Some(role) = role() {
        return print_hashes(&role);
    }
    let hashes = |tokens, algorithms, least_flops| run(tokens, algorithms, least_flops).0;
    let (rising, falling) = ("1 33 64 144 201 256", "256! 201 144 33! 64 1!");
    let plain = hashes(rising, "plain:1", "inf");
    assert_eq!(plain.lines().count(), 18);
    for other in ["sliced:1", "ragged:1", "split:1", "stream:1"] {
        assert_ne!(hashes(rising, other, "inf"), plain, "{other}");
    }
    let untimed = hashes(rising, "plain:9,ragged:9,stream:9,even:9,split:9,sliced:9", "inf");
    assert_eq!(hashes(rising, "plain:9,ragged:1,stream:2,even:5,split:3,sliced:4", "0"), untimed);
    assert_eq!(hashes(falling, "plain:9,ragged:5,stream:3,even:4,split:2,sliced:1", "0"), untimed);
    // At odd counts the first refuses and the second has other bits, which the third must not hide.
    let refusing = hashes(rising, "even:1,sliced:9,plain:9", "0");
    assert_eq!(hashes(falling, "even:9,sliced:9,plain:1", "0"), refusing);
    // What a product in place adds to survives its timing, even if it is kept in pieces.
    let [timed, untimed] = ["0", "inf"].map(|flops| hashes("4200!", "plain:2,plain:1", flops));
    assert_eq!(timed, untimed);
    Ok(())
}

#[test]
fn other_token_counts_of_a_bucket_ask_nothing_and_wait_for_nothing() -> Result<()> {
    crate::support::needs_simulator!(Ok(()));
    if let Some(role) = role() {
        return run_passes(&role);
    }
    let algorithms = "plain:10,sliced:1,plain:5";
    let [one, many, two_buckets] =
        ["256", "256 131 130 199 256 200", "256 128"].map(|tokens| run(tokens, algorithms, "0").1);
    for key in ["heuristic_queries", "synchronisations", "allocations"] {
        assert_eq!(many[key], one[key], "{key}");
    }
    assert_eq!([&one, &two_buckets].map(|run| &run["heuristic_queries"]), [3, 6]);
    assert_eq!(two_buckets["allocations"], one["allocations"]);

    // Where all of a bucket's algorithms refuse a count, each product asks once for that count.
    let (warnings, refused) = run("131 131", &format!("{}plain:1", "even:1,".repeat(6)), "0");
    assert_eq!((warnings.as_str(), &refused["heuristic_queries"]), ("", &(3 + 2).into()));
    Ok(())
}

#[test]
fn a_timed_run_has_the_bits_and_the_memory_of_an_untimed_one() {
    let scratch = Scratch::new();
    let flags = "--device cuda --bf16 true --lora_rank 16 --per_device_train_batch_size 2 \
                 --max_steps 2 --learning_rate 1e-2 --divergence_guard false";
    let command = |name, least_flops| {
        let mut command = simulated(&scratch.command(name, flags));
        command.env("TRAINER_TUNE_FLOPS", least_flops).env("GPU_SIM_STATS", format!("{name}.json"));
        command
    };
    let [timed, untimed] = [("timed", "0"), ("untimed", "inf")].map(|(name, least_flops)| {
        expect_status(&mut command(name, least_flops), 0);
        final_bytes(&scratch.path(name))
    });
    assert_eq!(timed, untimed);
    crate::support::needs_simulator!();
    let [timed, untimed] = ["timed.json", "untimed.json"].map(|name| json(&scratch.path(name)));
    assert!(timed["algorithms"]["2"].as_u64() > timed["algorithms"]["0"].as_u64());
    for key in ["peak_bytes", "allocations"] {
        assert_eq!(timed[key], untimed[key], "{key}");
    }
    let refusal = expect_status(&mut command("refused", "many"), 2);
    assert!(refusal.contains("TRAINER_TUNE_FLOPS is \"many\", not a number"), "{refusal}");
}
