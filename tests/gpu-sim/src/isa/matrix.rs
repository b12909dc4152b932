//! Tensor-core instructions, with the fragment layouts of the PTX ISA's sections "Matrix
//! Fragments for mma.m16n8k16 with floating point type" and "ldmatrix".
//!
//! There, a lane has `group = lane / 4` and `member = lane % 4`, and each 32-bit register holds
//! two neighbouring elements of an 8 x 8 tile, the first in its low half.

use super::statement::{Statement, Type};
use crate::float::Format;
use crate::machine::{Access, Op, Register, Row, Space, Warp};
use crate::statistics::Direction::Read;

pub fn decode(s: &mut Statement) -> Option<Op> {
    s.expect(&["sync", "aligned"])?;
    match s.opcode {
        "mma" => multiply(s),
        "ldmatrix" => load(s),
        _ => {
            s.expect(&["m8n8", "trans", "b16"])?;
            let (result, [source]) = s.result_and_sources()?;
            let step = move |warp: &mut Warp| {
                warp.registers[result] = transpose(&warp.registers[source]);
                Ok(())
            };
            Some(Op::Together(None, Box::new(step)))
        }
    }
}

fn multiply(s: &mut Statement) -> Option<Op> {
    s.expect(&["row", "col"])?;
    let depth = s.choose(&[("m16n8k16", 16), ("m16n8k8", 8)])?;
    let types = [s.take_type()?, s.take_type()?, s.take_type()?, s.take_type()?];
    let formats = types.map(|t| if let Type::Float(format, 1) = t { Some(format) } else { None });
    let [d, a, b, c] = [0, 1, 2, 3].map(|index| s.list(index).unwrap_or_default().to_vec());
    ([d.len(), a.len(), b.len(), c.len()] == [4, depth / 4, depth / 8, 4]).then_some(())?;
    let [Some(Format::F32), Some(input), other, Some(Format::F32)] = formats else { return None };
    (other == Some(input) && input.bits() == 16).then_some(())?;
    let step = move |warp: &mut Warp| {
        let (mut left, mut right) = ([[0f32; 16]; 16], [[0f32; 8]; 16]);
        // A: a0 a1 | a2 a3 (8 rows down) | a4 a5 (8 columns on) | a6 a7 (both).
        for (index, &register) in a.iter().enumerate() {
            for_each_element(warp, register, input, |group, along, value| {
                left[group + index % 2 * 8][along + index / 2 * 8] = value;
            });
        }
        // B: b0 b1 | b2 b3 (8 rows down), in the column of the lane's group.
        for (index, &register) in b.iter().enumerate() {
            for_each_element(warp, register, input, |group, along, value| {
                right[along + index * 8][group] = value;
            });
        }
        let product = left.map(|row| {
            let mut sums = [0f32; 8];
            for (factor, right) in row.iter().zip(&right) {
                sums.iter_mut().zip(right).for_each(|(sum, value)| *sum += factor * value);
            }
            sums
        });
        // C and D: c0 | c1 | c2 (8 rows down) | c3, one number in each register.
        let sums: [Row; 4] = std::array::from_fn(|index| {
            std::array::from_fn(|lane| {
                let addend = f32::from_bits(warp.registers[c[index]][lane] as u32);
                let term = product[lane / 4 + index / 2 * 8][lane % 4 * 2 + index % 2];
                (term + addend).to_bits().into()
            })
        });
        d.iter().zip(sums).for_each(|(&result, row)| warp.registers[result] = row);
        Ok(())
    };
    Some(Op::Together(None, Box::new(step)))
}

/// Visits a register's tile as (group, position along the group's line, value).
fn for_each_element(
    warp: &Warp,
    register: Register,
    format: Format,
    mut visit: impl FnMut(usize, usize, f32),
) {
    for (lane, &pair) in warp.registers[register].iter().enumerate() {
        visit(lane / 4, lane % 4 * 2, format.widen(pair) as f32);
        visit(lane / 4, lane % 4 * 2 + 1, format.widen(pair >> 16) as f32);
    }
}

fn transpose(tile: &Row) -> Row {
    let element =
        |row: usize, column: usize| tile[row * 4 + column / 2] >> (column % 2 * 16) & 0xffff;
    std::array::from_fn(|lane| {
        element(lane % 4 * 2, lane / 4) | element(lane % 4 * 2 + 1, lane / 4) << 16
    })
}

/// Lanes `8i` to `8i + 7` give the addresses of the rows of tile `i`.
fn load(s: &mut Statement) -> Option<Op> {
    s.expect(&["m8n8", "b16"])?;
    let (tiles, transposed) = (s.choose(&[("x1", 1), ("x2", 2), ("x4", 4)])?, s.flag("trans"));
    let space = Some(s.space()).filter(|space| matches!(space, Space::Shared | Space::Generic))?;
    let (results, address) =
        (s.list(0).filter(|list| list.len() == tiles)?.to_vec(), s.address(1)?);
    let step = move |warp: &mut Warp| {
        let addresses = address.in_each_lane(warp);
        warp.count(space, u32::MAX >> (32 - 8 * tiles), &addresses, 16, Read);
        for (index, &result) in results.iter().enumerate() {
            let mut tile = [0; 32];
            for (lane, row) in (index * 8..).zip(tile.chunks_mut(4)) {
                if space == Space::Generic
                    && addresses[lane] >> 32 << 32 != Space::Shared.generic_base()
                {
                    return Err((lane, "ldmatrix reads outside shared memory".into()));
                }
                let bytes = warp.read(Space::Shared, lane, addresses[lane], 16, Access::WholeWarp);
                let (pairs, _) = bytes.map_err(|message| (lane, message))?.as_chunks();
                row.iter_mut()
                    .zip(pairs)
                    .for_each(|(value, pair)| *value = u32::from_le_bytes(*pair).into());
            }
            warp.registers[result] = if transposed { transpose(&tile) } else { tile };
        }
        Ok(())
    };
    Some(Op::Together(None, Box::new(step)))
}
