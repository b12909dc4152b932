//! The router, and the weights that it gives the sorted rows.

use anyhow::Result;

use crate::backend::Matrix;
use crate::backend::cuda::Cuda;
use crate::backend::cuda::view::{RawView, address_or_null, bytes_of, raw_or_absent};
use crate::backend::op::{ExpertLoad, Route, RouteBackward, RowFactors, Scoring};

#[repr(C)]
struct RawRoute {
    scores: RawView,
    bias: u64,
    expert_scales: u64,
    choices: u64,
    places: u64,
    offsets: u64,
    sources: u64,
    firsts: u64,
    nexts: u64,
    weights: u64,
    tokens: u32,
    experts: u32,
    per_token: u32,
    groups: u32,
    kept_groups: u32,
    sigmoid: u32,
    normalize: u32,
    logit_scale: f32,
    scale: f32,
}

impl Cuda {
    fn address_of(&self, matrix: impl Into<Option<Matrix>>) -> Result<u64> {
        self.optional(matrix.into()).map(address_or_null)
    }

    fn route_operands(&self, route: Route) -> Result<RawRoute> {
        let Route { rule, scores, routing, .. } = route;
        Ok(RawRoute {
            scores: self.view(scores)?.raw(),
            bias: self.address_of(route.bias)?,
            expert_scales: self.address_of(route.expert_scales.map(|scales| scales.value))?,
            choices: self.address_of(routing.choices)?,
            places: self.address_of(routing.places)?,
            offsets: self.address_of(routing.offsets)?,
            sources: self.address_of(routing.tokens)?,
            firsts: self.address_of(routing.firsts)?,
            nexts: self.address_of(routing.nexts)?,
            weights: self.address_of(routing.weights)?,
            tokens: scores.rows as u32,
            experts: scores.cols as u32,
            per_token: rule.per_token as u32,
            groups: rule.groups.map_or(0, |groups| groups.count as u32),
            kept_groups: rule.groups.map_or(0, |groups| groups.kept as u32),
            sigmoid: u32::from(rule.scoring == Scoring::Sigmoid),
            normalize: u32::from(rule.normalize),
            logit_scale: rule.logit_scale,
            scale: rule.scale,
        })
    }

    pub(super) fn route(&mut self, route: Route) -> Result<()> {
        let operands = self.route_operands(route)?;
        let (tokens, experts) = route.scores.shape();
        self.launch(self.kernel("route_choose")?.tiles(tokens, 1), &[&operands])?;
        let sort = self.kernel("route_sort")?.blocks(experts, 1);
        self.launch(sort.at_most_threads(route.routing.weights.rows.div_ceil(4)), &[&operands])?;
        self.launch(self.kernel("route_weigh")?.tiles(tokens, 1), &[&operands])
    }

    pub(super) fn route_backward(&mut self, op: RouteBackward) -> Result<()> {
        let operands = self.route_operands(op.route)?;
        let (tokens, experts) = op.route.scores.shape();
        let d_weights = self.address_of(op.d_weights)?;
        let d_scales = op.route.expert_scales.and_then(|scales| scales.gradient);
        self.launch(
            self.kernel("route_backward")?.tiles(tokens, 1),
            &[
                &operands,
                &d_weights,
                &self.address_of(op.balance.map(|balance| balance.repeats))?,
                &self.address_of(op.balance.map(|balance| balance.slopes))?,
                &self.view(op.d_logits)?.raw(),
                &u32::from(d_scales.is_some()),
            ],
        )?;
        let Some(d_scales) = d_scales else { return Ok(()) };
        let grid = self.kernel("route_scale_gradients")?.blocks(experts, 1);
        self.launch(grid, &[&operands, &d_weights, &self.address_of(d_scales)?])
    }

    pub(super) fn expert_load(&mut self, op: ExpertLoad) -> Result<()> {
        let (tokens, experts) = op.route.scores.shape();
        let operands = self.route_operands(op.route)?;
        self.launch(
            self.kernel("expert_load")?.blocks(experts, 1).at_most_threads(tokens),
            &[&operands, &self.address_of(op.repeats)?, &self.address_of(op.sums)?],
        )
    }

    /// The backward pass scales the gradient, and also has the forward pass's input and `d_values`.
    pub(super) fn scale_rows(
        &mut self,
        factors: RowFactors,
        [x, y]: [Matrix; 2],
        backward: Option<(Matrix, Matrix)>,
    ) -> Result<()> {
        let (input, d_values) = backward.unzip();
        let [x, y] = [self.view(x)?, self.view(y)?];
        let input = self.optional(input)?;
        self.launch(
            self.kernel("apply_row_factors")?.tiles(x.rows, 1).moving(bytes_of([
                Some(x),
                Some(y),
                input,
            ])),
            &[
                &self.view(factors.values)?.raw(),
                &u32::from(factors.sigmoid),
                &x.raw(),
                &y.raw(),
                &raw_or_absent(input),
                &raw_or_absent(self.optional(d_values)?),
                &(x.rows as u32),
                &i32::try_from(x.cols)?,
            ],
        )
    }
}
