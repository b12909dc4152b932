//! The processor that a run will use, as far as planning needs to know it.

use anyhow::{Result, bail};

use crate::args::{self, Precision};
use crate::backend::cpu::{self, Cpu, Isa};
use crate::backend::cuda::{self, CardModel, Cuda, Gpu, GpuMemory};
use crate::backend::{DType, Device, Extents};
use crate::dist::MachineShare;

/// The program, its tokenizer, its threads and the buffers through which weights are loaded.
const CPU_OVERHEAD: usize = 150 << 20;

#[derive(Clone)]
pub enum Hardware {
    Cpu {
        isa: Isa,
        threads: usize,
        free: Option<usize>,
    },
    Gpu(Box<Gpu>, GpuMemory, HostMemory),
    /// Any card, for a forecast on a machine that has none.
    AbsentGpu,
    /// This card, for a forecast of a run on another machine.
    NamedGpu(&'static CardModel),
}

/// The memory of a GPU's host, before the run took any.
#[derive(Clone, Copy)]
pub struct HostMemory {
    /// Of the whole machine or its container, if that is known.
    pub free: Option<u64>,
    /// The ranks that share it.
    pub ranks: usize,
}

impl Hardware {
    /// For a process that has the machine to itself.
    pub fn find(wanted: args::DeviceChoice) -> Result<Self> {
        Self::find_share(wanted, MachineShare::first_of(1))
    }

    /// A GPU that is present but unusable is an error, never a reason to take the CPU.
    pub fn find_share(wanted: args::DeviceChoice, share: MachineShare) -> Result<Self> {
        let gpus = Self::gpus(wanted)?;
        if !gpus.is_empty() {
            // Slurm can show each rank only its own GPUs. Two ranks on one are refused later.
            let gpu = &gpus[share.gpu % gpus.len()];
            let memory = gpu.memory()?;
            let free = cpu::available_memory().map(|free| free as u64);
            let host = HostMemory { free, ranks: share.on_memory };
            return Ok(Self::Gpu(Box::new(gpu.clone()), memory, host));
        }
        if wanted == args::DeviceChoice::Cuda {
            return Ok(Self::AbsentGpu);
        }
        Ok(Self::Cpu {
            isa: Isa::best()?,
            threads: cpu::threads_among(share.on_cores)?,
            free: cpu::available_memory().map(|free| free / share.on_memory),
        })
    }

    /// Whether int8 products are faster than those of the compute type.
    pub fn has_fast_int8(&self) -> bool {
        !matches!(self, Self::Cpu { isa: Isa::Portable, .. })
    }

    pub fn gpus(wanted: args::DeviceChoice) -> Result<Vec<Gpu>> {
        if wanted == args::DeviceChoice::Cpu { Ok(Vec::new()) } else { cuda::probe() }
    }

    /// Takes account of the buffers that NCCL has allocated since the GPU was found.
    pub fn measure_again(&mut self) -> Result<()> {
        if let Self::Gpu(gpu, memory, _) = self {
            *memory = gpu.memory()?;
        }
        Ok(())
    }

    pub fn open(&self) -> Result<Device> {
        Ok(Device::new(match self {
            Self::Cpu { isa, threads, .. } => Box::new(Cpu::new(*threads, *isa)?),
            Self::Gpu(gpu, ..) => Box::new(Cuda::open(gpu)?),
            Self::AbsentGpu | Self::NamedGpu(_) => bail!(
                "device is cuda, but this machine shows no NVIDIA GPU. See nvidia-smi and \
                 CUDA_VISIBLE_DEVICES, or use --device cpu"
            ),
        }))
    }

    pub fn name(&self) -> String {
        match self {
            Self::Cpu { isa, threads, .. } => format!("CPU ({threads} threads, {})", isa.name()),
            Self::Gpu(gpu, ..) => gpu.to_string(),
            Self::AbsentGpu => "an NVIDIA GPU (none is here)".into(),
            Self::NamedGpu(card) => format!("NVIDIA {card}"),
        }
    }

    pub fn is_gpu(&self) -> bool {
        !matches!(self, Self::Cpu { .. })
    }

    /// Whether the run's memory is the host's, which other programs need too.
    pub fn uses_host_memory(&self) -> bool {
        match self {
            Self::Cpu { .. } => true,
            Self::Gpu(gpu, ..) => gpu.is_integrated,
            Self::AbsentGpu | Self::NamedGpu(_) => false,
        }
    }

    /// Only a GPU that is here has a host of known size.
    pub fn host_memory(&self) -> HostMemory {
        match self {
            Self::Gpu(_, _, host) => *host,
            Self::Cpu { .. } | Self::AbsentGpu | Self::NamedGpu(_) => {
                HostMemory { free: None, ranks: 1 }
            }
        }
    }

    pub fn has_bf16(&self) -> bool {
        match self {
            Self::Gpu(gpu, ..) => cuda::has_bf16(gpu.capability),
            Self::NamedGpu(card) => cuda::has_bf16(card.capability),
            Self::Cpu { .. } | Self::AbsentGpu => true,
        }
    }

    pub fn compute_type(&self, precision: Option<Precision>) -> DType {
        match (precision, self) {
            (Some(Precision::Float32), _) => DType::F32,
            (Some(Precision::Fp16), _) => DType::F16,
            (None, Self::Cpu { isa, .. }) => isa.fastest_dtype(),
            (Some(Precision::Bf16) | None, _) if self.has_bf16() => DType::Bf16,
            (Some(Precision::Bf16) | None, _) => DType::F16,
        }
    }

    /// Generation waits for memory, so 16-bit weights pay wherever they are quick to widen.
    pub fn generation_type(&self, precision: Option<Precision>) -> DType {
        match (precision, self) {
            (None, Self::Cpu { isa, .. }) if *isa >= Isa::Avx2 => DType::Bf16,
            _ => self.compute_type(precision),
        }
    }

    /// For a user who asked for a type that [`Self::compute_type`] does not give.
    pub fn precision_note(&self, precision: Option<Precision>) -> Option<String> {
        (precision == Some(Precision::Bf16) && !self.has_bf16())
            .then(|| format!("{} has no bf16, so fp16 takes its place.", self.name()))
    }

    /// The bytes that a run can have here, [`Hardware::overhead`] included, if that is known.
    pub fn available(&self) -> Option<u64> {
        // The rest is for the driver's rounding and NCCL's buffers.
        let on_card = |memory: GpuMemory| memory.free / 100 * 97 + memory.context;
        let bytes = match self {
            // The rest is for the page cache and other programs.
            Self::Cpu { free, .. } => (*free)? / 10 * 9,
            Self::Gpu(_, memory, _) => on_card(*memory),
            Self::NamedGpu(card) => {
                let context = cuda::ESTIMATED_CONTEXT_BYTES;
                on_card(GpuMemory { free: card.usable_memory() - context, context })
            }
            Self::AbsentGpu => return None,
        };
        Some(bytes as u64)
    }

    pub fn overhead(&self) -> (&'static str, u64) {
        let (name, bytes) = match self {
            Self::Cpu { .. } => ("program", CPU_OVERHEAD),
            Self::Gpu(_, memory, _) => ("CUDA context", memory.context),
            Self::AbsentGpu | Self::NamedGpu(_) => ("CUDA context", cuda::ESTIMATED_CONTEXT_BYTES),
        };
        (name, bytes as u64)
    }

    /// What a buffer of this size really takes.
    pub fn footprint(&self, bytes: usize) -> u64 {
        (if self.is_gpu() { cuda::footprint(bytes) } else { bytes }) as u64
    }

    pub fn scratch_bytes(&self, extents: &Extents) -> u64 {
        match self {
            Self::Cpu { threads, .. } => cpu::scratch_bytes(extents, *threads) as u64,
            Self::Gpu(..) | Self::AbsentGpu | Self::NamedGpu(_) => {
                cuda::scratch_bytes(extents) as u64
            }
        }
    }

    /// A device that allocates what this one would, and only counts it.
    pub fn dry(&self) -> Device {
        Device::dry_with(match self {
            Self::Cpu { isa, .. } => cpu::expanded_length(*isa),
            Self::Gpu(..) | Self::AbsentGpu | Self::NamedGpu(_) => cuda::expanded_length,
        })
    }

    /// Every pass dequantises or packs all the weights, which takes as long as this many tokens do.
    pub fn pass_cost_in_tokens(&self) -> f64 {
        if self.is_gpu() { 250.0 } else { 24.0 }
    }

    /// A longer pass takes more memory and is no faster. An expert sees only a share of a pass.
    pub fn useful_pass_tokens(&self, sparsity: f64) -> usize {
        if self.is_gpu() { 16_384 } else { 8192.min((1536.0 * sparsity) as usize) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generation_takes_bf16_where_it_is_quick_to_widen_unless_told_otherwise() {
        let cpu = |isa| Hardware::Cpu { isa, threads: 1, free: None };
        assert_eq!(cpu(Isa::Portable).generation_type(None), DType::F32);
        assert_eq!(cpu(Isa::Avx2).generation_type(None), DType::Bf16);
        assert_eq!(cpu(Isa::Avx2).generation_type(Some(Precision::Float32)), DType::F32);
        assert_eq!(cpu(Isa::Avx2).compute_type(None), DType::F32);
    }
}
