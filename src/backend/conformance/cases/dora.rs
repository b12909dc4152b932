//! Element-wise factors, and DoRA's row lengths.

use super::*;
use crate::backend::Dropout;
use crate::backend::op::{Factor, Gains, Growth, Op, RowLengths, Scale};

pub fn cases() -> Vec<Case> {
    vec![
        gains((5, 64), true).typical(),
        gains((1, 2), false),
        gains((131, 37), false).strided(Ragged),
        gains((70, 600), true).twice(),
        masks((5, 64)).typical(),
        masks((9, 1031)).strided(Ragged),
        factors((5, 64)),
        factors((9, 1031)).strided(Ragged),
        lengths((24, 16)).typical(),
        lengths((9, 16)),
        lengths((1, 1)),
        lengths((67, 531)).strided(Ragged).twice(),
    ]
}

/// `float32` adds to a float32 residual in place, as a projection that ends a sub-block does.
fn gains(shape: (usize, usize), float32: bool) -> Case {
    Case::new("scale", format!("gains on {shape:?}"), move |rig| {
        let vector = (1, shape.1);
        let mut lengths = rig.random(shape.1, 2.0, 0.3);
        lengths[0] = 0.0;
        let lengths = rig.packed(vector, F32, Values(&lengths))?;
        let magnitudes = rig.packed(vector, F32, Random(2.0))?;
        let magnitudes = rig.trained("the magnitudes", magnitudes, 1.0, Rounded)?;
        let gains = Gains { magnitudes, lengths };
        let x = rig.view(shape, rig.dtype, Input(1.0))?;
        let y =
            rig.view(shape, rig.float(float32), if float32 { Random(1.0) } else { Unwritten })?;
        let bias = float32.then(|| rig.packed(vector, F32, Random(1.0))).transpose()?;
        rig.expect("y", y, Rounded);
        let factor = Factor::Gains(gains);
        let addend = float32.then_some(y);
        rig.run(Op::Scale(Scale { x, factor, bias, addend, y }))?;

        let dy = rig.view(shape, rig.dtype, Input(1.0))?;
        rig.expect("dx", x, Rounded);
        rig.run(Op::ScaleBackward { gains, x, dy })
    })
}

fn masks(shape: (usize, usize)) -> Case {
    Case::new("scale", format!("masks on {shape:?}"), move |rig| {
        let keys = rig.indices(shape.0, 1 << 30);
        let dropout =
            Dropout { rate: 0.3, row_keys: rig.integers(&keys, 1)?, module_key: rig.word() };
        let (x, addend) =
            (rig.view(shape, rig.dtype, Random(1.0))?, rig.view(shape, rig.dtype, Input(1.0))?);
        for (name, factor, addend) in [
            ("the dropout", Factor::Dropout(dropout), None),
            ("the remainder", Factor::Remainder(dropout), Some(addend)),
            ("the sum", Factor::One, Some(addend)),
        ] {
            let y = rig.view(shape, rig.dtype, Unwritten)?;
            rig.expect(name, y, Rounded);
            rig.run(Op::Scale(Scale { x, factor, bias: None, addend, y }))?;
        }
        Ok(())
    })
}

fn factors(shape: (usize, usize)) -> Case {
    Case::new("scale", format!("factors in place on {shape:?}"), move |rig| {
        let mut positions = rig.indices(shape.0, 1000);
        positions[..2].copy_from_slice(&[15, 16]);
        let positions = rig.integers(&positions, 1)?;
        for (name, factor) in [
            ("the constant", Factor::Constant(-2.7)),
            ("the positions", Factor::Position { positions, beta: 0.3, interval: 16 }),
            ("the soft cap", Factor::SoftCap(1.5)),
        ] {
            let x = rig.view(shape, rig.dtype, Input(2.0))?;
            rig.expect(name, x, Rounded);
            rig.run(Op::Scale(Scale::in_place(x, factor)))?;
        }
        Ok(())
    })
}

fn lengths((rows, cols): (usize, usize)) -> Case {
    Case::new("row lengths", format!("{:?}", (rows, cols)), move |rig| {
        let x = rig.view((rows, cols), rig.dtype, Input(1.0))?;
        let start = rig.random(rows, 3.0, 0.3);
        let growth = Growth {
            start: rig.packed((1, rows), F32, Values(&start))?,
            across: rig.view((cols, rows), F32, Random(1.0))?,
            scale: (cols as f32).sqrt().recip(),
        };
        for (name, growth) in [("the lengths", None), ("the grown lengths", Some(growth))] {
            let lengths = rig.packed((1, rows), F32, Unwritten)?;
            rig.expect(name, lengths, Rounded);
            rig.run(Op::RowLengths(RowLengths { x, growth, lengths }))?;
        }
        Ok(())
    })
}
