//! What differs between cards and generations. A new card needs a row of [`CARDS`], and no more.

use crate::backend::DType;

/// Ampere's compute capability, which the general kernels need.
pub const OLDEST_CAPABILITY: (u32, u32) = (8, 0);

/// The oldest cuBLASLt with kernels for this compute capability. Blackwell's came with 12.8.
pub fn oldest_cublas((major, _): (u32, u32)) -> (usize, usize) {
    if major >= 10 { (12, 8) } else { (12, 0) }
}

/// NVIDIA's datasheets: words of the device's name, then dense TFLOP/s for 16-bit products summed
/// in float32, and for float32. A longer name comes before the name that it contains.
const CARDS: [(&str, f64, f64); 21] = [
    ("H100 PCIe", 756.0, 51.0),
    ("H100 NVL", 835.0, 60.0),
    ("H100", 989.0, 67.0),
    ("H200 NVL", 835.0, 60.0),
    ("H200", 989.0, 67.0),
    ("GH200", 989.0, 67.0),
    ("H800 PCIe", 756.0, 51.0),
    ("H800", 989.0, 67.0),
    ("A100", 312.0, 19.5),
    ("A800", 312.0, 19.5),
    ("A40", 149.7, 37.4),
    ("A30", 165.0, 10.3),
    ("A10", 125.0, 31.2),
    ("L40S", 362.0, 91.6),
    ("L40", 181.0, 90.5),
    ("L4", 121.0, 30.3),
    ("RTX A6000", 154.8, 38.7),
    ("RTX 3090 Ti", 80.0, 40.0),
    ("RTX 3090", 71.0, 35.6),
    ("RTX 4090", 165.2, 82.6),
    ("RTX 5090", 209.5, 104.8),
];

/// In FLOP/s. Slices and cut-down versions of a card have no entry.
pub fn peak_flops(name: &str, dtype: DType) -> Option<f64> {
    let words: Vec<&str> = name.split([' ', '-']).collect();
    let has = |word: &str| words.iter().any(|other| other.eq_ignore_ascii_case(word));
    if ["MIG", "Laptop", "D"].into_iter().any(has) {
        return None;
    }
    let &(_, half, single) = CARDS.iter().find(|card| card.0.split(' ').all(has))?;
    Some(1e12 * if dtype == DType::F32 { single } else { half })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_are_told_apart_by_whole_words() {
        for (name, expected) in [
            ("NVIDIA H100 80GB HBM3", Some(989e12)),
            ("NVIDIA H100 PCIe", Some(756e12)),
            ("NVIDIA A100-SXM4-80GB", Some(312e12)),
            ("NVIDIA A10", Some(125e12)),
            ("NVIDIA L40S", Some(362e12)),
            ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
            ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
            ("NVIDIA RTX A1000", None),
        ] {
            assert_eq!(peak_flops(name, DType::Bf16), expected, "{name}");
        }
    }
}
