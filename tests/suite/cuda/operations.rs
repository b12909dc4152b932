//! Single operations and transfers.

use anyhow::Result;
use trainer::backend::conformance::Suite;
use trainer::backend::op::{Attention, HeadLayout, Spans};
use trainer::backend::{DType, Op, Purpose};

use crate::support::{again, gpu, on_gpu, passed, role};

#[test]
fn bf16_conforms() -> Result<()> {
    on_gpu(|mut device| Suite::full(DType::Bf16).verify(&mut device))
}

#[test]
fn fp16_conforms() -> Result<()> {
    on_gpu(|mut device| Suite::full(DType::F16).verify(&mut device))
}

#[test]
fn float32_conforms() -> Result<()> {
    on_gpu(|mut device| Suite::full(DType::F32).verify(&mut device))
}

#[test]
fn products_that_cublas_refuses_run_anyway_with_one_warning() -> Result<()> {
    crate::support::needs_simulator!(Ok(()));
    if role().is_some() {
        let products = |operation: &str| ["linear", "cross-entropy"].contains(&operation);
        return Suite::self_test(DType::Bf16).only(products).verify(&mut gpu()?);
    }
    let errors = passed(again("refused", &[("GPU_SIM_NO_ALGORITHM", "1")]).output());
    assert_eq!(errors.matches("cuBLASLt has no algorithm").count(), 1, "{errors}");
    Ok(())
}

/// With too small a normaliser, every key of a row seems to dominate it.
#[test]
fn attention_has_no_race_on_damaged_normalisers() -> Result<()> {
    on_gpu(|mut device| {
        let (tokens, layout) =
            (40, HeadLayout { heads: 1, kv_heads: 1, size: 16, interleaved: false });
        let mut spans = Spans::allocate(&mut device, 1)?;
        spans.set(&mut device, &[(tokens, 0)])?;
        let mut filled = |cols, dtype, value| {
            let view = device.allocate(Purpose::Activations, tokens, cols, dtype)?;
            device.upload_floats(view, &vec![value; view.elements()]).map(|()| view)
        };
        let [qkv, d_qkv, out, d_out] = [48, 48, 16, 16].map(|cols| filled(cols, DType::Bf16, 0.5));
        let (log_sums, d_qkv) = (filled(1, DType::F32, -4.0)?, d_qkv?);
        let attention = Attention::new(qkv?, layout, &spans, out?, log_sums);
        device.run(Op::AttentionBackward { attention, d_out: d_out?, d_qkv })?;
        // All values are equal, so no score has a gradient, whatever its weight.
        assert_eq!(device.download_floats(d_qkv)?[39 * 48..][..32], [0.0; 32]);
        Ok(())
    })
}

#[test]
fn an_upload_longer_than_the_ring_arrives_whole() -> Result<()> {
    on_gpu(|mut device| {
        let words: Vec<u32> = (0..4_500_001).collect();
        let view = device.allocate(Purpose::Weights, 1, words.len(), DType::U32)?;
        for range in [0..3, 3..words.len()] {
            device.upload(view.slice_cols(range.clone()), &words[range])?;
        }
        assert!(device.download::<u32>(view)? == words);
        Ok(())
    })
}

#[test]
fn kernels_can_come_from_a_folder() -> Result<()> {
    if role().is_some() {
        let mut device = gpu()?;
        let pair = device.allocate(Purpose::Activations, 2, 1, DType::F32)?;
        let (x, y) = (pair.slice_rows(0..1), pair.slice_rows(1..2));
        device.upload_floats(x, &[3.0])?;
        device.run(Op::Convert { x, y })?;
        assert_eq!(device.download_floats(y)?, [42.0]);
        let mut refusal = |op| format!("{:#}", device.run(op).unwrap_err());
        let changed = refusal(Op::SumSquares { x, sum: y });
        assert!(
            changed.contains("sum_squares in optimizer.ptx takes arguments of [8]"),
            "{changed}"
        );
        let absent = refusal(Op::Activation { kind: trainer::backend::op::Activation::Gelu, x, y });
        assert!(absent.contains("activation.ptx: TRAINER_KERNELS is"), "{absent}");
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let convert =
        "convert(.param .align 8 .b8 x[24], .param .align 8 .b8 y[24], .param .u64 cols) {
        .reg .b64 %to; ld.param.u64 %to, [y]; st.global.f32 [%to], 0f42280000; ret; }";
    for (file, entry) in
        [("convert", convert), ("optimizer", "sum_squares(.param .u64 x) { ret; }")]
    {
        let ptx = format!(".version 8.0\n.target sm_80\n.visible .entry {entry}");
        std::fs::write(folder.path().join(format!("{file}.ptx")), ptx)?;
    }
    let manifest = include_str!("../../../kernels/ptx/manifest.json");
    std::fs::write(folder.path().join("manifest.json"), manifest)?;
    passed(again("edited", &[]).env("TRAINER_KERNELS", folder.path()).output());
    Ok(())
}
