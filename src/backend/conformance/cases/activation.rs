//! Activations, forward and backward.

use super::*;
use crate::backend::op::{Activation, Op};

pub fn cases() -> Vec<Case> {
    let cases = |kind| {
        [
            case(kind, (5, 64), 2.0, true).typical(),
            case(kind, (1, 1), 2.0, false),
            case(kind, (67, 37), 2.0, false).strided(Ragged),
            case(kind, (6, 21), 2.0, true).strided(Ragged),
            case(kind, (3, 2100), 2.0, true),
            case(kind, (130, 128), 0.1, false),
            // Large enough to overflow `exp`.
            case(kind, (4, 100), 60.0, false),
        ]
    };
    [Activation::SwiGlu, Activation::Gelu, Activation::GeGlu, Activation::Glu].map(cases).concat()
}

/// `in_place` also makes the output again, as a layer's backward pass does.
fn case(kind: Activation, (rows, cols): (usize, usize), size: f32, in_place: bool) -> Case {
    Case::new("activation", format!("{kind:?} {:?} of size {size}", (rows, cols)), move |rig| {
        let x = rig.view((rows, cols * kind.fan_in()), rig.dtype, Input(size))?;
        let y = rig.view((rows, cols), rig.dtype, Unwritten)?;
        rig.expect("y", y, Rounded);
        rig.run(Op::Activation { kind, x, y })?;

        let dy = rig.view(y.shape(), rig.dtype, Input(1.0))?;
        let dx = if in_place { x } else { rig.view(x.shape(), rig.dtype, Unwritten)? };
        rig.expect("dx", dx, Rounded);
        let y = in_place.then(|| rig.view(y.shape(), rig.dtype, Unwritten)).transpose()?;
        y.inspect(|&y| rig.expect("y again", y, Rounded));
        rig.run(Op::ActivationBackward { kind, x, dy, dx, y })
    })
}
