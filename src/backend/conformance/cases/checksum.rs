//! The checksum.

use anyhow::ensure;

use super::*;
use crate::backend::op::{Op, checksum};

pub fn cases() -> Vec<Case> {
    [1, 300, 70_001].map(case).into()
}

fn case(count: usize) -> Case {
    Case::new("checksum", format!("{count} words"), move |rig| {
        let words: Vec<u32> = (0..count).map(|_| rig.word()).collect();
        let x = rig.integers(&words, count)?;
        let sum = rig.integers(&[u32::MAX], 1)?;
        rig.may_change(sum);
        rig.run(Op::Checksum { x, sum })?;
        // Answers are compared as floats, which would lose the low bits.
        let found = rig.device.download::<u32>(sum)?[0];
        ensure!(found == checksum(&words, 0).wrapping_sub(1), "the checksum is {found:#x}");
        Ok(())
    })
}
