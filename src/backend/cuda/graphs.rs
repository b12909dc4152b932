//! Passes as CUDA graphs.
//!
//! A pass runs directly the first time, which loads its kernels and chooses its products'
//! algorithms: neither can be captured. The second time it is captured, and from then on replayed.

use std::collections::HashMap;
use std::ffi::c_int;
use std::ptr::null_mut;

use anyhow::Result;

use super::Cuda;
use super::driver::{Owned, call};
use crate::backend::{BufferId, GraphAction, GraphKey, Graphs};

/// Graphs take memory on the card, out of the context's allowance. Once they hold this much, further
/// passes run directly.
const MOST_BYTES: usize = 64 << 20;
/// They take the host's too.
const MOST_NODES: usize = 32_768;
/// Before CUDA 12.4, a driver keeps 64 KB on the card for each launch in a graph.
const OLDEST_DRIVER: c_int = 12_040;

struct Graph {
    executable: Owned,
    nodes: usize,
    bytes: usize,
}

struct GraphPass {
    /// `None` until its second run.
    graph: Option<Graph>,
    /// How many buffers there were at its first run. It cannot use a later one.
    buffers: usize,
}

pub struct GraphCache {
    enabled: bool,
    passes: HashMap<GraphKey, GraphPass>,
}

impl GraphCache {
    pub fn new(driver_version: c_int) -> Self {
        let wanted = std::env::var_os("TRAINER_CUDA_GRAPHS").is_none_or(|value| value != "0");
        Self { enabled: wanted && driver_version >= OLDEST_DRIVER, passes: HashMap::new() }
    }

    /// For when the working memory moves.
    pub fn clear(&mut self) {
        self.passes.clear();
    }

    pub fn forget_users_of(&mut self, freed: BufferId) {
        self.passes.retain(|_, pass| pass.buffers <= freed.0);
    }

    fn has_capacity(&self) -> bool {
        let graphs = self.passes.values().flat_map(|pass| &pass.graph);
        let (nodes, bytes) = graphs.fold((0, 0), |sum, it| (sum.0 + it.nodes, sum.1 + it.bytes));
        self.enabled && nodes < MOST_NODES && bytes < MOST_BYTES
    }
}

impl Cuda {
    fn launch_graph(&self, graph: &Graph) -> Result<()> {
        let driver = self.context.driver;
        let stream = self.stream.handle();
        // SAFETY: both are alive, and a graph is dropped with any memory that it uses.
        unsafe { call!(driver, cuGraphLaunch(graph.executable.handle, stream)) }
    }

    /// Ends the capture, whether or not all was `recorded`. Also gives the card's free bytes before.
    fn instantiate(&self, recorded: Result<()>) -> Result<(Graph, usize)> {
        let driver = self.context.driver;
        let stream = self.stream.handle();
        let mut nodes = 0;
        // SAFETY: each two functions are a pair, and without a list only the count is written.
        unsafe {
            let end = |graph: &mut _| call!(driver, cuStreamEndCapture(stream, graph));
            let captured = Owned::new(end, driver.cuGraphDestroy);
            let captured = recorded.and(captured)?;
            call!(driver, cuGraphGetNodes(captured.handle, null_mut(), &mut nodes))?;
            let free_before = self.context.memory()?.0;
            let executable = Owned::new(
                |new| call!(driver, cuGraphInstantiateWithFlags(new, captured.handle, 0)),
                driver.cuGraphExecDestroy,
            )?;
            Ok((Graph { executable, nodes, bytes: 0 }, free_before))
        }
    }
}

impl Graphs for Cuda {
    fn begin(&mut self, key: GraphKey) -> Result<GraphAction> {
        /// Leaves the calls of other threads, such as NCCL's, alone.
        const THREAD_LOCAL: c_int = 1;
        self.context.enter()?;
        match self.graphs.passes.get(&key).map(|pass| &pass.graph) {
            Some(Some(graph)) => self.launch_graph(graph).map(|()| GraphAction::Replayed),
            Some(None) if self.graphs.has_capacity() => {
                let driver = self.context.driver;
                let stream = self.stream.handle();
                // SAFETY: the stream is alive.
                unsafe { call!(driver, cuStreamBeginCapture_v2(stream, THREAD_LOCAL))? };
                Ok(GraphAction::Capture)
            }
            _ => {
                self.graphs
                    .passes
                    .insert(key, GraphPass { graph: None, buffers: self.buffers.len() });
                Ok(GraphAction::Direct)
            }
        }
    }

    fn end_capture(&mut self, key: GraphKey, recorded: Result<()>) -> Result<bool> {
        match self.instantiate(recorded) {
            Ok((mut graph, free_before)) => {
                // The first launch is what moves it to the card.
                self.launch_graph(&graph)?;
                graph.bytes = free_before.saturating_sub(self.context.memory()?.0);
                self.graphs.passes.entry(key).and_modify(|pass| pass.graph = Some(graph));
            }
            Err(cause) => {
                eprintln!(
                    "warning: cannot make a CUDA graph ({cause:#}); launching each kernel instead, \
                     which gives the same results"
                );
                self.graphs.enabled = false;
                // Memory may be what was short.
                self.stream.synchronize()?;
                self.graphs.clear();
            }
        }
        Ok(self.graphs.enabled)
    }
}
