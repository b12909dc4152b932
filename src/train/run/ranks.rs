//! What the ranks must have in common: their arguments, their inputs, one memory plan, and always
//! the same weights.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::replica::Replica;
use crate::args::Plan;
use crate::dist::{ProcessGroup, name_ranks};
use crate::train::checksum::hash_views;
use crate::train::hardware::Hardware;
use crate::train::memory::{Forecast, Planner};
use crate::train::setup::Setup;

/// Keys that may differ from machine to machine. Files count by their contents instead.
const LOCAL_ENDINGS: [&str; 3] = ["_dir", "_file", "_path"];
const LOCAL_KEYS: &str = "nproc node_rank master_addr master_port max_memory max_host_memory \
     resume_from_checkpoint disable_tqdm";

/// Refuses ranks that would not take the same decisions, or two that would use one GPU.
pub fn compare_arguments(plan: &Plan, hardware: &Hardware, group: &ProcessGroup) -> Result<()> {
    let mut keys: BTreeMap<String, Value> = serde_json::from_str(&plan.to_json())?;
    keys.retain(|key, _| {
        !LOCAL_KEYS.split(' ').any(|it| it == key)
            && !LOCAL_ENDINGS.iter().any(|it| key.ends_with(it))
    });
    let mut facts: BTreeMap<_, _> = keys.into_iter().map(|(k, v)| (k, v.to_string())).collect();
    facts.insert("trainer's version".into(), env!("CARGO_PKG_VERSION").into());
    let (kind, gpu) = match hardware {
        // Each code path rounds in its own way, and the weights would drift apart.
        Hardware::Cpu { isa, .. } => (format!("a CPU with TRAINER_CPU_ISA={}", isa.name()), None),
        Hardware::Gpu(gpu, ..) if !hardware.has_bf16() => {
            ("a GPU without bf16".into(), Some(gpu.uuid.clone()))
        }
        Hardware::Gpu(gpu, ..) => ("a GPU".into(), Some(gpu.uuid.clone())),
        Hardware::AbsentGpu | Hardware::NamedGpu(_) => ("a GPU".into(), None),
    };
    facts.insert("the device".into(), kind);
    group.require_same(facts)?;

    let mut users = BTreeMap::new();
    for (rank, gpu) in group.all_gather(gpu)?.into_iter().enumerate() {
        if let Some(first) = gpu.and_then(|gpu| users.insert(gpu, rank)) {
            bail!(
                "ranks {first} and {rank} would use the same GPU, and each needs its own; lower \
                 nproc, or see CUDA_VISIBLE_DEVICES"
            );
        }
    }
    Ok(())
}

pub fn plan_memory(setup: &Setup, group: &ProcessGroup) -> Result<Forecast> {
    agree_on_plan(setup.planner(), group)
}

/// The plan of the rank with the least memory, on the host with the least.
pub fn agree_on_plan(planner: Planner, group: &ProcessGroup) -> Result<Forecast> {
    let host_budget = group.all_gather(planner.host_budget)?.into_iter().flatten().min();
    let planner = Planner { host_budget, ..planner };
    let own = planner.plan()?;
    let all = group.all_gather((planner.budget.unwrap_or(u64::MAX), own.plan))?;
    let tightest = all.into_iter().min_by_key(|&(budget, _)| budget);
    planner.forecast(tightest.map_or(own.plan, |(_, plan)| plan))
}

/// The files' fingerprints only sample the weights, so the loaded ones are compared in full.
pub fn compare_loaded_model(replica: &mut Replica) -> Result<()> {
    if replica.group.world.size == 1 {
        return Ok(());
    }
    let mut views = replica.engine.model.frozen_bytes(&replica.device);
    views.push(replica.engine.model.trainable.values);
    let hash = hash_views(&mut replica.device, &views)?;
    let loaded = [("the loaded model".into(), format!("#{hash:016x}"))];
    // A failing device can look like another model.
    replica
        .group
        .require_same(loaded.into())
        .or_else(|other| replica.check_device().and(Err(other)))
}

/// Ranks that have drifted apart would each be training another model.
pub fn compare_weights(replica: &mut Replica) -> Result<()> {
    if replica.group.world.size == 1 {
        return Ok(());
    }
    let own = hash_views(&mut replica.device, &[replica.engine.model.trainable.values])?;
    let all = replica.group.all_gather(own)?;
    let holders = |hash| all.iter().filter(|&other| other == hash).count();
    // In a tie, rank 0's counts as the common one.
    let common = all.iter().max_by_key(|&hash| (holders(hash), *hash == all[0], hash));
    let odd: Vec<usize> = (0..all.len()).filter(|&rank| Some(&all[rank]) != common).collect();
    ensure!(
        odd.is_empty(),
        "after step {}, the weights of {} differ from those of the other ranks, so they were \
             not saved. A device is at fault; test each with `trainer doctor`",
        replica.state.step,
        name_ranks(&odd)
    );
    Ok(())
}
