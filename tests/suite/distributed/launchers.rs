//! Ranks that another launcher starts.

use trainer::args::Plan;
use trainer::dist::{Machine, ProcessRole, World};

use super::*;

const SHORT: &str = "--max_steps 3";

/// On a machine with four GPUs.
fn role(flags: &str, variables: &str) -> anyhow::Result<ProcessRole> {
    let launch = Plan::from_flags(flags.split_whitespace()).unwrap().launch;
    let variable = |name: &str| {
        let mut pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
    };
    ProcessRole::from_variables(&launch, &variable, || Ok(4))
}

#[test]
fn each_launcher_s_variables_give_the_rank_and_world_size() {
    let slurm = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_NTASKS=7 SLURM_LOCALID=1 \
                 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=2(x2),3 \
                 SLURM_STEP_NODELIST=rack[2-3]-gpu[07-09,12],other";
    let torch =
        "RANK=5 WORLD_SIZE=7 LOCAL_RANK=1 LOCAL_WORLD_SIZE=3 MASTER_ADDR=first MASTER_PORT=9";
    let open_mpi = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=7 OMPI_COMM_WORLD_LOCAL_RANK=1 \
                    OMPI_COMM_WORLD_LOCAL_SIZE=3";
    for (variables, address, port) in [
        (slurm, Some("rack2-gpu07"), Some(20014)),
        (&format!("PMI_RANK=5 PMI_SIZE=7 {slurm}"), Some("rack2-gpu07"), Some(20014)),
        (torch, Some("first"), Some(9)),
        (&format!("{torch} SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_NTASKS=2"), Some("first"), Some(9)),
        (open_mpi, None, None),
        ("PMI_RANK=5 PMI_SIZE=7 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=3", None, None),
    ] {
        let ProcessRole::Rank(config) = role("--nproc 3", variables).unwrap() else {
            panic!("{variables}")
        };
        assert_eq!(
            [config.world, config.local],
            [(5, 7), (1, 3)].map(|(rank, size)| World { rank, size })
        );
        assert_eq!((config.master_addr.as_deref(), config.master_port), (address, port));
    }
}

#[test]
fn a_batch_script_is_no_rank_and_one_task_a_machine_starts_that_machine_s_ranks() {
    let job = "SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=1(x2)";
    for step in ["", "SLURM_STEP_ID=4294967290", "SLURM_STEP_ID=0 SLURM_PTY_PORT=1"] {
        assert_eq!(role("", &format!("{job} {step}")).unwrap(), ProcessRole::Single);
    }
    let machine = Machine { node: World { rank: 1, size: 2 }, processes: 4 };
    let found = role("--nproc auto", &format!("{job} SLURM_STEP_ID=0")).unwrap();
    assert_eq!(found, ProcessRole::Launcher(machine));
    let refusal = |variables| role("", variables).unwrap_err().to_string();
    assert_says(&refusal("RANK=two WORLD_SIZE=3"), "RANK is \"two\"");
    assert_says(&refusal("RANK=3 WORLD_SIZE=3"), "rank 3 of 3");
}

/// Starts two ranks as one machine's `srun` would.
fn srun() -> Command {
    let script = r#"export SLURM_JOB_ID=$$ SLURM_STEP_ID=0 SLURM_NTASKS=2 SLURM_STEP_TASKS_PER_NODE=2
        SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
        SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", script, "srun"]);
    shell
}

/// Has `launcher` start two ranks, which must train as one does.
fn assert_launches(launcher: Command) {
    let scratch = Scratch::new();
    let rank = scratch.command("out", &format!("{SEVEN} {SHORT} --per_device_train_batch_size 3"));
    expect_status(&mut through(launcher, &rank), 0);
    assert_same_training(
        &scratch.path("out"),
        &scratch.train("alone", &on_ranks(1, SHORT)),
        ADAPTER,
    );
}

#[test]
fn ranks_with_srun_s_variables_train_together() {
    assert_launches(srun());
}

#[test]
fn the_doctor_tests_the_links_between_a_launcher_s_gpus() {
    crate::support::needs_simulator!();
    let scratch = Scratch::new();
    let mut doctor = simulated(crate::support::trainer(&scratch.path("")).arg("doctor"));
    doctor.env("GPU_SIM_DEVICES", "2").env("TMPDIR", scratch.path(""));
    assert_says(&expect_status(&mut through(srun(), &doctor), 0), "between 2 ranks came out right");
}

#[test]
#[ignore = "needs torchrun beside TRAINER_PYTHON"]
fn torchrun_launches_two_ranks() {
    let python = std::env::var_os("TRAINER_PYTHON").expect("set TRAINER_PYTHON for this test");
    let mut torchrun = Command::new(Path::new(&python).with_file_name("torchrun"));
    torchrun.args(["--no-python", "--nproc_per_node", "2", "--master_addr", "127.0.0.1"]);
    torchrun.args(["--master_port", &(master_port() + 1).to_string()]);
    assert_launches(torchrun);
}

#[test]
#[ignore = "needs Open MPI's mpirun"]
fn mpirun_launches_two_ranks() {
    let mut mpirun = Command::new("mpirun");
    mpirun.args(["--allow-run-as-root", "--oversubscribe", "-np", "2"]);
    mpirun.args(["--mca", "oob_tcp_if_include", "lo", "--mca", "plm", "isolated"]);
    assert_launches(mpirun);
}
