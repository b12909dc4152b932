//! The ranks of a run, as each of them sees them. A single process is a group of one, with no
//! thread and no socket.
//!
//! All ranks must make the same exchanges in the same order.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::span::EnteredSpan;

use super::channel::{Announce, Channel};
use super::launcher::{catch_signals, die_with_launcher};
use super::rendezvous::{Rendezvous, host_name};
use super::{MachineShare, RankConfig, RankPhase, World, nccl, wire};
use crate::report::Transfer;

pub struct ProcessGroup {
    pub world: World,
    /// Among the ranks of this machine.
    local_rank: usize,
    pub(super) channel: Option<Arc<Channel>>,
    signal: OnceLock<Arc<AtomicUsize>>,
    /// Its span logs the time of the phase when it is dropped.
    phase: RefCell<Option<(RankPhase, EnteredSpan)>>,
}

/// The progress of a long task, for the watchdog and, once on each machine, for the user.
pub struct RankProgress<'a> {
    channel: Option<&'a Channel>,
    transfer: Option<Transfer>,
}

impl RankProgress<'_> {
    pub fn show(&self, label: &str, done: u64, total: u64) {
        self.channel.iter().for_each(|channel| channel.activity.advance(done, total));
        self.transfer.iter().for_each(|transfer| transfer.show(label, done, total));
    }
}

impl ProcessGroup {
    pub fn single() -> Self {
        let phase = RefCell::default();
        Self { world: World::SINGLE, local_rank: 0, channel: None, signal: OnceLock::new(), phase }
    }

    /// Waits for the other ranks. From then on the process must end through [`Self::leave`].
    ///
    /// # Safety
    /// The process must have no other thread yet, because this sets NCCL's variables.
    pub unsafe fn join(config: &RankConfig, output_dir: &Path, announce: Announce) -> Result<Self> {
        // SAFETY: promised by the caller.
        unsafe { nccl::configure() };
        die_with_launcher()?;
        let peers = Rendezvous::new(config, output_dir)?.connect()?;
        let signal = catch_signals()?;
        let channel = Some(Channel::open(config, peers, signal.clone(), announce)?);
        let RankConfig { world, local, .. } = *config;
        Ok(Self { world, local_rank: local.rank, channel, signal: signal.into(), ..Self::single() })
    }

    /// Ends the process once rank 0 has decided how the run ends. A group of one just returns.
    pub fn leave(&self, status: u8, message: String) {
        self.phase.take();
        if let Some(channel) = &self.channel {
            channel.leave(status, message)
        }
    }

    pub fn is_main(&self) -> bool {
        self.world.rank == 0
    }

    pub fn name(&self) -> String {
        format!("rank {} on {}", self.world.rank, host_name())
    }

    /// Says that this rank has met an error, and returns whether it has time to tidy up.
    pub fn fail(&self) -> bool {
        self.channel.iter().all(|channel| {
            channel.is_failing.store(true, Relaxed);
            !channel.has_ended()
        })
    }

    /// Names the file that is to say why the run ended, should this rank get no chance to.
    pub fn log_ending_in(&self, path: PathBuf) {
        self.channel.iter().for_each(|channel| drop(channel.log.set(path.clone())));
    }

    pub fn enter(&self, phase: RankPhase) {
        let mut current = self.phase.borrow_mut();
        current.take_if(|(earlier, _)| *earlier != phase);
        current.get_or_insert_with(|| {
            self.channel.iter().for_each(|channel| channel.enter(phase));
            (phase, tracing::info_span!("phase", rank = self.world.rank, name = %phase).entered())
        });
    }

    pub fn progress(&self) -> RankProgress<'_> {
        let transfer = (self.local_rank == 0).then(Transfer::default);
        RankProgress { channel: self.channel.as_deref(), transfer }
    }

    /// From now on a signal to stop no longer ends the run, and is left for [`Self::signal`].
    pub fn defer_signals(&self) -> Result<()> {
        match &self.channel {
            Some(channel) => channel.defers_signals.store(true, Relaxed),
            None => drop(self.signal.set(catch_signals()?)),
        }
        Ok(())
    }

    /// The signal that any rank has received.
    pub fn signal(&self) -> Result<Option<i32>> {
        Ok(self.all_gather(self.own_signal())?.into_iter().flatten().next())
    }

    pub fn own_signal(&self) -> Option<i32> {
        Some(self.signal.get()?.load(Relaxed) as i32).filter(|&signal| signal > 0)
    }

    /// Every rank's value. It travels as JSON, which has no NaN; [`Self::all_reduce`] takes any number.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        let Some(channel) = &self.channel else { return Ok(vec![value]) };
        let all = channel.exchange(serde_json::to_vec(&value)?, |parts| {
            let parts: Vec<&[u8]> = parts.iter().map(|part| &part[..]).collect();
            [b"[", &parts.join(&b',')[..], b"]"].concat()
        })?;
        serde_json::from_slice(&all).context("the ranks are out of step")
    }

    pub fn barrier(&self) -> Result<()> {
        self.all_gather(()).map(drop)
    }

    /// Rank 0 does the work, and all get its result. Its error ends the run.
    pub fn on_main<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.broadcast(self.is_main().then(work).transpose()?)
    }

    /// Gives all ranks the value that only rank 0 has.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, value: Option<T>) -> Result<T> {
        // In a list, because JSON cannot tell `None` from `Some(None)`.
        let own = Vec::from_iter(value.filter(|_| self.is_main()));
        self.all_gather(own)?.into_iter().flatten().next().context("the ranks are out of step")
    }

    /// Adds every rank's numbers, element by element.
    pub fn all_reduce(&self, numbers: Vec<f64>) -> Result<Vec<f64>> {
        let Some(channel) = &self.channel else { return Ok(numbers) };
        let sum = channel.exchange(bytemuck::cast_slice(&numbers).to_vec(), wire::add::<f64>)?;
        Ok(bytemuck::pod_collect_to_vec(&sum))
    }

    /// One rank of each machine goes first, so that the others find its downloads and its data.
    pub fn local_main_first<T>(
        &self,
        phase: RankPhase,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.enter(phase);
        if self.local_rank == 0 {
            let done = work()?;
            self.barrier().map(|()| done)
        } else {
            self.barrier().and_then(|()| work())
        }
    }

    /// Refuses, by name, whatever another rank has differently from rank 0.
    pub fn require_same(&self, facts: BTreeMap<String, String>) -> Result<()> {
        let first = self.on_main(|| Ok(facts.clone()))?;
        let names: BTreeSet<&String> = first.keys().chain(facts.keys()).collect();
        let differs = |name: &String| {
            let [here, there] = [&facts, &first].map(|it| it.get(name).map_or("not set", |it| it));
            (here != there).then(|| format!("{name} is {here} there and {there} on rank 0"))
        };
        let all = self.all_gather(names.into_iter().filter_map(differs).collect::<Vec<_>>())?;
        if let Some((rank, differences)) = all.iter().enumerate().find(|(_, it)| !it.is_empty()) {
            bail!("rank {rank} differs from rank 0: {}", differences.join("; "));
        }
        Ok(())
    }

    /// A launcher may have given each rank cores of its own, which need no dividing.
    pub fn share_of_machine(&self) -> Result<MachineShare> {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let cores = status.lines().find(|line| line.starts_with("Cpus_allowed:"));
        let own = (host_name(), cores.map(str::to_owned));
        let all = self.all_gather(own.clone())?;
        Ok(MachineShare {
            gpu: self.local_rank,
            on_cores: all.iter().filter(|other| **other == own).count(),
            on_memory: all.iter().filter(|other| other.0 == own.0).count(),
        })
    }
}
