//! Collectives between the devices of several processes, as NCCL has them.

use anyhow::Result;

use super::Matrix;

/// Each works in place on a float32 vector. A rank's part is one of as many equal parts as there
/// are ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    /// Every rank gets the sum.
    AllReduce,
    /// Every rank gets its part of the sum. The rest of its vector is then undefined.
    ReduceScatter,
    /// Every rank gets every other's part.
    AllGather,
    /// Every rank gets rank 0's vector.
    Broadcast,
}

pub trait Communicator {
    /// Of the library behind it, which this loads.
    fn version(&mut self) -> Result<String>;

    /// Made by one rank, for all to join with.
    fn unique_id(&mut self) -> Result<Vec<u8>>;

    /// Returns once all ranks have joined.
    fn init_rank(&mut self, unique_id: &[u8], rank: usize, world_size: usize) -> Result<()>;

    /// Takes its place in the order of the device's work, and returns once it is done.
    fn collective(&mut self, kind: Collective, vector: Matrix) -> Result<()>;
}
