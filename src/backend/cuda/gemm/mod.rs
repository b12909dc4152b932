//! Matrix products. cuBLASLt's algorithm is chosen once for each shape and bucket of token counts.
//!
//! The bits of a result depend on its shape alone: not on timings, nor on the order in which a run
//! meets its shapes. A shape met before needs no wait, allocation or timing.

mod equality;
mod timing;

use std::collections::HashMap;
use std::sync::Once;

use anyhow::{Context, Result};

use super::cublas::{Algorithm, GemmShape, LONGEST_OPERAND, Problem, Workspace};
use super::driver::Allocation;
use super::view::{Gemm, raw_or_absent};
use super::{Cuda, LEAST_WORKSPACE_BYTES};
use crate::backend::Workload;

/// The number of tokens changes with each micro-batch, and a step makes some twenty plans for it.
const MOST_PLANS: usize = 8192;
const CANDIDATES: usize = 6;
/// An H100 does less than this in about the time that the host takes to queue a product.
const LEAST_TIMED_FLOPS: f64 = 1e10;

pub struct Choices {
    least_timed_flops: f64,
    /// By the shape at a bucket's end.
    buckets: HashMap<GemmShape, Bucket>,
    plans: HashMap<GemmShape, GemmPlan>,
}

#[derive(Clone)]
struct Bucket {
    /// In the heuristic's order.
    suggested: Vec<Algorithm>,
    /// Has the bits of the first, and took less time.
    faster: Option<Algorithm>,
}

/// How to multiply at one token count.
struct GemmPlan {
    problem: Problem,
    /// To be tried in turn.
    algorithms: Vec<Algorithm>,
    /// Whether the bucket's algorithms all refused, and the heuristic was asked at this very size.
    asked: bool,
}

impl Choices {
    pub fn new() -> Result<Self> {
        const NAME: &str = "TRAINER_TUNE_FLOPS";
        let stated = std::env::var(NAME).ok().filter(|text| !text.is_empty()).map(|text| {
            let flops = text.parse().ok().filter(|&flops: &f64| flops >= 0.0);
            flops.with_context(|| format!("{NAME} is {text:?}, not a number such as 1e10 or inf"))
        });
        let least_timed_flops = stated.transpose()?.unwrap_or(LEAST_TIMED_FLOPS);
        Ok(Self { least_timed_flops, buckets: HashMap::new(), plans: HashMap::new() })
    }
}

/// Buckets end at the powers of two up to 128, then at whole tiles of 128 and four to a doubling.
fn bucket_end(tokens: usize) -> usize {
    let power = tokens.next_power_of_two();
    tokens.next_multiple_of((power / 8).max(power.min(128)))
}

impl Cuda {
    pub(super) fn multiply(&mut self, product: Gemm) -> Result<()> {
        if let Some(halves) = product.halves(LONGEST_OPERAND) {
            return halves.into_iter().try_for_each(|half| self.multiply(half));
        }
        let Gemm { d, .. } = product;
        let name = || format!("product {} x {} x {}", d.rows, product.depth(), d.cols);
        self.profiled(name, Some(Workload::Flops(product.flops())), |cuda| {
            cuda.multiply_whole(product)
        })
    }

    fn multiply_whole(&mut self, product: Gemm) -> Result<()> {
        let memory = match &mut self.workspace {
            Some(memory) => memory,
            none => none.insert(Allocation::device(self.context.driver, LEAST_WORKSPACE_BYTES)?),
        };
        let workspace = Workspace { address: memory.address, bytes: memory.bytes };
        let shape = GemmShape::new(product, workspace);
        let mut plan = match self.choices.plans.remove(&shape) {
            Some(plan) => plan,
            None => self.plan(product, workspace)?,
        };
        let mut done = self.follow(&plan, product, workspace)?;
        if !done && !plan.asked {
            (plan.algorithms, plan.asked) = (self.cublas.suggest(&plan.problem, 1)?, true);
            done = self.follow(&plan, product, workspace)?;
        }
        if self.choices.plans.len() >= MOST_PLANS {
            self.choices.plans.clear();
        }
        self.choices.plans.insert(shape, plan);
        if done { Ok(()) } else { self.multiply_slowly(product) }
    }

    fn follow(&self, plan: &GemmPlan, product: Gemm, workspace: Workspace) -> Result<bool> {
        for algorithm in &plan.algorithms {
            if self.cublas.run(&plan.problem, algorithm, product, workspace, &self.stream)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn plan(&mut self, product: Gemm, workspace: Workspace) -> Result<GemmPlan> {
        let Bucket { suggested, faster } = self.bucket(product, workspace)?;
        let problem = self.cublas.problem(GemmShape::new(product, workspace))?;
        let accepts = |algorithm: &Algorithm| self.cublas.accepts(&problem, algorithm);
        let unsplit = |algorithm: &Algorithm| self.cublas.accepts_unsplit(&problem, algorithm);
        let faster = faster.filter(|faster| unsplit(faster) && unsplit(&suggested[0]));
        let algorithms = match suggested.iter().position(accepts) {
            // The faster one stands in for the first only. A later one may have other bits.
            Some(0) => faster.into_iter().chain([suggested[0]]).collect(),
            Some(later) => vec![suggested[later]],
            None => Vec::new(),
        };
        Ok(GemmPlan { problem, algorithms, asked: false })
    }

    fn bucket(&mut self, product: Gemm, workspace: Workspace) -> Result<Bucket> {
        let at_end = product.with_tokens(bucket_end(product.tokens()));
        let shape = GemmShape::new(at_end, workspace);
        if let Some(bucket) = self.choices.buckets.get(&shape) {
            return Ok(bucket.clone());
        }
        let suggested = self.cublas.suggest(&self.cublas.problem(shape)?, CANDIDATES)?;
        let mut faster = None;
        if at_end.flops() >= self.choices.least_timed_flops {
            let equals = self.equals_of_the_first(&suggested, product, workspace)?;
            faster = self.faster_than_the_first(&equals, product, workspace)?;
        }
        let id = || faster.as_ref().or(suggested.first()).and_then(|it| self.cublas.id(it));
        let sizes = [at_end.d.rows, at_end.depth(), at_end.d.cols];
        tracing::debug!(?sizes, id = id(), by_timing = faster.is_some(), "cuBLASLt algorithm");
        let bucket = Bucket { suggested, faster };
        self.choices.buckets.insert(shape, bucket.clone());
        Ok(bucket)
    }

    fn multiply_slowly(&mut self, product: Gemm) -> Result<()> {
        let Gemm { a, b, scale, c, d } = product;
        let depth = product.depth();
        static NOTICE: Once = Once::new();
        NOTICE.call_once(|| {
            let shape = format!("{} x {depth} x {}", d.rows, d.cols);
            eprintln!(
                "warning: cuBLASLt has no algorithm for a {shape} product; using a slow kernel"
            );
        });
        self.launch(
            self.kernel("matmul")?.cells(d.rows, d.cols),
            &[
                &a.view.raw(),
                &i32::from(a.transposed),
                &b.view.raw(),
                &i32::from(b.transposed),
                &(depth as i32),
                &scale,
                &raw_or_absent(c),
                &d.raw(),
                &d.cols,
            ],
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_holds_its_own_end_and_is_at_most_a_quarter_or_a_tile_wide() {
        for tokens in 1..40_000 {
            let end = bucket_end(tokens);
            assert_eq!(bucket_end(end), end);
            assert!((tokens..tokens + 128.max(tokens / 4)).contains(&end), "{tokens}: {end}");
        }
        assert_eq!([1, 3, 65, 129, 4096, 4097].map(bucket_end), [1, 4, 128, 256, 4096, 5120]);
    }
}
