//! Paths and commands that the tests share.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use trainer::backend::Device;
use trainer::backend::cuda::{self, Cuda};

/// The trainer that `TRAINER_ON_CARD` names. With it, the simulator's tests run on the machine's own
/// GPU, and nothing depends on where this binary was built.
fn on_card() -> Option<PathBuf> {
    let path = std::env::var_os("TRAINER_ON_CARD").filter(|path| !path.is_empty())?;
    Some(Path::new(&path).canonicalize().expect("TRAINER_ON_CARD must name the trainer's binary"))
}

/// True on a real card, where it says that the rest of the current test is skipped.
pub fn lacks_simulator() -> bool {
    let lacks = on_card().is_some();
    if lacks {
        let test = std::thread::current();
        let line = format!("skipped, needs the simulator: {}\n", test.name().unwrap());
        // Unlike `eprintln!`, this is shown for a test that passes.
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
    lacks
}

/// Ends a test on a real card, for what needs the simulator's counters, settings or planted faults.
macro_rules! needs_simulator {
    ($($passed:expr)?) => {
        if $crate::support::lacks_simulator() {
            return $($passed)?;
        }
    };
}
pub(crate) use needs_simulator;

/// A path in the repository.
pub fn repository(path: &str) -> PathBuf {
    if on_card().is_none() {
        return Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    }
    let root = std::env::current_dir().unwrap();
    assert!(root.join("tests/fixtures").is_dir(), "run this from the repository's root");
    root.join(path)
}

/// A path under `tests/fixtures`.
pub fn fixture(path: &str) -> PathBuf {
    repository("tests/fixtures").join(path)
}

/// A path in the folder of other people's files, which only `#[ignore]`d tests read.
pub fn shared(path: &str) -> PathBuf {
    let folder = std::env::var_os("TRAINER_SHARED").expect("set TRAINER_SHARED for this test");
    Path::new(&folder).join(path)
}

/// The real binary, offline, with its caches inside `scratch`.
pub fn trainer(scratch: &Path) -> Command {
    let mut command = Command::new(on_card().unwrap_or(env!("CARGO_BIN_EXE_trainer").into()));
    command
        .current_dir(scratch)
        .env_remove("RUST_LOG")
        .env("HF_HUB_OFFLINE", "1")
        .env("HF_HOME", scratch.join("hf"))
        .env("XDG_CACHE_HOME", scratch.join("cache"));
    command
}

/// `command` on the simulated GPU, or on the real card. Arguments and `GPU_SIM_*` variables may
/// still be added.
pub fn simulated(command: &Command) -> Command {
    let mut wrapped = Command::new(command.get_program());
    if on_card().is_none() {
        // Cargo builds the simulator, a dev-dependency, into the folder of the test binary.
        let library = std::env::current_exe().unwrap().with_file_name("libgpu_sim.so");
        wrapped = Command::new(repository("tests/gpu-sim/run"));
        wrapped.arg(command.get_program());
        wrapped.env("GPU_SIM_LIBRARY", library).env_remove("CUDA_VISIBLE_DEVICES");
    }
    wrapped.args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => wrapped.env(name, value),
            None => wrapped.env_remove(name),
        };
    }
    if let Some(folder) = command.get_current_dir() {
        wrapped.current_dir(folder);
    }
    wrapped
}

/// Runs a script of `tests/python`, and returns the JSON that it prints.
pub fn python(script: &str, arguments: &[&Path]) -> serde_json::Value {
    let python = std::env::var_os("TRAINER_PYTHON").expect("set TRAINER_PYTHON for this test");
    let script = repository("tests/python").join(script);
    let output = Command::new(python).arg(script).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

const ROLE: &str = "SIMULATOR_TEST_ROLE";

/// What this process is to do, if it is a test's second run.
pub fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

/// The current test again, on the simulator.
pub fn again(role: &str, variables: &[(&str, &str)]) -> Command {
    let mut command = simulated(&Command::new(std::env::current_exe().unwrap()));
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    command.arg("--include-ignored");
    command.env(ROLE, role).envs(variables.iter().copied());
    command
}

/// Returns what a second run printed on stderr.
pub fn passed(output: std::io::Result<Output>) -> String {
    let output = output.unwrap();
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("1 passed"), "{report}{errors}");
    errors
}

/// The first GPU, which in a test's second run is the simulator's.
pub fn gpu() -> anyhow::Result<Device> {
    Ok(Device::new(Box::new(Cuda::open(&cuda::probe()?[0])?)))
}

/// Runs the current test's body on the simulated GPU, in a second process.
pub fn on_gpu(test: impl FnOnce(Device) -> anyhow::Result<()>) -> anyhow::Result<()> {
    on_capability("8.6", test)
}

/// The same on a simulated card of this capability. Nothing may be printed, so no kernel is replaced.
pub fn on_capability(
    capability: &str,
    test: impl FnOnce(Device) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    if role().is_some() {
        return test(gpu()?);
    }
    assert_eq!(passed(again("test", &[("GPU_SIM_CAPABILITY", capability)]).output()), "");
    Ok(())
}
