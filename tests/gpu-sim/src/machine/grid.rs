//! Runs the blocks of a launch.

use super::flow::Flow;
use super::shared::Shared;
use super::{Op, Preset, Program, Row, Warp};
use crate::Result;
use crate::memory::Memory;
use crate::statistics::Counters;

#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub grid: [usize; 3],
    pub block: [usize; 3],
    pub dynamic_shared_bytes: usize,
    pub parameters: &'a [u8],
}

/// Keeps the register file between launches, because mapping it anew would take longer than
/// most small kernels.
#[derive(Default)]
pub struct Machine {
    registers: Vec<Row>,
}

/// Where a kernel went wrong, and how.
pub struct KernelFault {
    pub line: u32,
    pub block: [usize; 3],
    pub thread: [usize; 3],
    pub message: String,
}

fn coordinates(index: usize, [x, y, _]: [usize; 3]) -> [usize; 3] {
    [index % x, index / x % y, index / (x * y)]
}

struct Block<'a> {
    program: &'a Program,
    launch: Launch<'a>,
    threads: usize,
    registers: Vec<&'a mut [Row]>,
    local: Vec<Vec<u8>>,
    shared: Shared,
    global: &'a mut Memory,
    counters: Option<&'a mut Counters>,
}

impl Machine {
    pub fn run(
        &mut self,
        program: &Program,
        launch: Launch,
        global: &mut Memory,
        counters: Option<&mut Counters>,
    ) -> Result<(), KernelFault> {
        let threads: usize = launch.block.iter().product();
        let (warps, rows) = (threads.div_ceil(32), program.registers);
        if self.registers.len() < warps * rows {
            self.registers = vec![[0; 32]; warps * rows];
        }
        let mut block = Block {
            program,
            launch,
            threads,
            registers: self.registers.chunks_mut(rows).take(warps).collect(),
            local: vec![vec![0; 32 * program.local_bytes]; warps],
            shared: Shared::new(&program.shared, launch.dynamic_shared_bytes, threads),
            global,
            counters,
        };
        for index in 0..launch.grid.iter().product() {
            let position = coordinates(index, launch.grid);
            block.preset_registers(position, index == 0);
            block.run().map_err(|(instruction, thread, message)| KernelFault {
                line: program.instructions[instruction].line,
                block: position,
                thread: coordinates(thread, launch.block),
                message,
            })?;
        }
        Ok(())
    }
}

impl Block<'_> {
    fn preset_registers(&mut self, position: [usize; 3], first_block: bool) {
        let Launch { grid, block, .. } = self.launch;
        let presets = self.program.presets.iter();
        for &(register, preset) in
            presets.filter(|(_, p)| first_block || matches!(p, Preset::BlockIndex(_)))
        {
            for (warp, registers) in self.registers.iter_mut().enumerate() {
                registers[register] = std::array::from_fn(|lane| match preset {
                    Preset::Constant(value) => value,
                    Preset::Lane => lane as u64,
                    Preset::ThreadIndex(axis) => coordinates(warp * 32 + lane, block)[axis] as u64,
                    Preset::BlockSize(axis) => block[axis] as u64,
                    Preset::BlockIndex(axis) => position[axis] as u64,
                    Preset::GridSize(axis) => grid[axis] as u64,
                });
            }
        }
    }

    fn warp(&mut self, index: usize) -> Warp<'_> {
        Warp {
            registers: self.registers[index],
            active: 0,
            first_thread: index * 32,
            global: self.global,
            shared: &mut self.shared,
            local: &mut self.local[index],
            parameters: self.launch.parameters,
            counters: self.counters.as_deref_mut(),
        }
    }

    /// An error holds the instruction's index, the thread and the message.
    fn run(&mut self) -> Result<(), (usize, usize, String)> {
        let instructions = &self.program.instructions;
        let mut flows: Vec<Flow> =
            (0..self.threads).step_by(32).map(|first| Flow::new(self.threads - first)).collect();
        self.shared.start_block();
        loop {
            let mut barrier: Option<usize> = None;
            for (index, flow) in flows.iter_mut().enumerate() {
                let reached = (flow.run(instructions, &mut self.warp(index)))
                    .map_err(|(at, (lane, message))| (at, index * 32 + lane, message))?;
                if let (Some(here), Some(there)) = (reached, barrier)
                    && here != there
                {
                    let line = instructions[there].line;
                    let message = format!("divergent barrier: other warps wait at line {line}");
                    return Err((here, index * 32, message));
                }
                barrier = barrier.or(reached);
            }
            let Some(barrier) = barrier else { return Ok(()) };
            self.shared.barrier();
            if let Some(counters) = &mut self.counters {
                counters.barriers += 1;
            }
            if let Op::Barrier(Some(vote)) = &instructions[barrier].op {
                let (mut yes, mut all) = (0, 0);
                for (index, flow) in flows.iter().enumerate() {
                    yes += (self.warp(index).ballot(vote.predicate) & flow.alive()).count_ones();
                    all += flow.alive().count_ones();
                }
                let outcome = [u64::from((vote.outcome)(yes, all)); 32];
                self.registers.iter_mut().for_each(|registers| registers[vote.result] = outcome);
            }
        }
    }
}
