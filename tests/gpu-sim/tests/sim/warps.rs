//! Instructions that involve several lanes, and what is counted about them.

use gpu_sim::float::{Format, Rounding};

use crate::support::{gpu, run, run_on};

#[track_caller]
fn assert_each(threads: u32, body: &str, expected: impl Fn(u32) -> u32) {
    assert_eq!(
        run(threads as usize, body).unwrap(),
        Vec::from_iter((0..threads).map(expected)),
        "{body}"
    );
}

#[test]
fn shuffles_and_votes() {
    assert_each(32, "shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", |t| t ^ 5);
    assert_each(32, "shfl.sync.up.b32 %r0, %t, 3, 0, -1;", |t| if t < 3 { t } else { t - 3 });
    // 0x181f makes segments of 8 lanes.
    assert_each(32, "shfl.sync.idx.b32 %r0, %t, 10, 0x181f, -1;", |t| t / 8 * 8 + 2);
    let down = "shfl.sync.down.b32 %r0|%p0, %t, 2, 0x181f, -1; @!%p0 mov.u32 %r0, 99;";
    assert_each(32, down, |t| if t % 8 < 6 { t + 2 } else { 99 });
    let few = "setp.lt.u32 %p0, %t, 35;";
    let ballot = format!("{few} vote.sync.ballot.b32 %r0, %p0, -1;");
    assert_each(40, &ballot, |t| if t < 32 { u32::MAX } else { 7 });
    assert_each(64, &format!("{few} bar.red.popc.u32 %r0, 0, %p0;"), |_| 35);
    assert_each(32, "redux.sync.add.u32 %r0, %t, -1;", |_| 496);
}

#[test]
fn lanes_reconverge_wherever_the_compiler_put_their_blocks() {
    // Thread t loops t times, and odd threads then detour through a block after the shuffle.
    let body = "
        mov.u32 %r1, 0; mov.u32 %r2, 0;
        again: setp.ge.u32 %p0, %r1, %t; @%p0 bra counted;
        add.u32 %r1, %r1, 1; add.u32 %r2, %r2, %r1; bra again;
        counted: and.b32 %r3, %t, 1; setp.eq.u32 %p1, %r3, 1; @%p1 bra detour;
        joined: shfl.sync.bfly.b32 %r0, %r2, 1, 31, -1; bar.sync 0; bra done;
        detour: add.u32 %r2, %r2, 1000; bra joined;
        done:";
    assert_each(64, body, |t| (t ^ 1) * ((t ^ 1) + 1) / 2 + (t ^ 1) % 2 * 1000);
}

#[test]
fn calls_return_early_and_atomics_add_up() {
    let call = "sub.u32 %r1, %t, 5;
        { .param .b32 a; .param .b32 b; st.param.b32 [a], %r1;
          call.uni (b), magnitude, (a); ld.param.b32 %r0, [b]; }";
    assert_each(32, call, |t| t.abs_diff(5));
    let sum = "st.shared.u32 [%s], 0; bar.sync 0; red.shared.add.u32 [tile], %t; bar.sync 0;
        ld.shared.u32 %r0, [tile];";
    assert_each(64, sum, |_| 63 * 32);
}

#[test]
fn an_asynchronous_copy_fills_with_zeros_beyond_its_source_size() {
    let body = "cp.async.cg.shared.global [tile], [%in+16], 16, 8; cp.async.commit_group;
        cp.async.wait_group 0; ld.shared.v4.u32 {%r1, %r2, %r3, %r4}, [tile];
        mad.lo.u32 %r0, %r1, 10, %r2; add.u32 %r0, %r0, %r3; add.u32 %r0, %r0, %r4;";
    assert_each(1, body, |_| 45);
}

/// The specification's formulas for the (row, column) of element `i` of a lane's fragment.
fn a_element(lane: usize, i: usize) -> (usize, usize) {
    let row = if i < 2 || (4..6).contains(&i) { lane >> 2 } else { (lane >> 2) + 8 };
    (row, lane % 4 * 2 + (i & 1) + if i < 4 { 0 } else { 8 })
}

fn b_element(lane: usize, i: usize) -> (usize, usize) {
    (lane % 4 * 2 + (i & 1) + if i < 2 { 0 } else { 8 }, lane >> 2)
}

fn c_element(lane: usize, i: usize) -> (usize, usize) {
    (if i < 2 { lane >> 2 } else { (lane >> 2) + 8 }, lane % 4 * 2 + (i & 1))
}

#[test]
fn mma_follows_the_specified_fragments() {
    let a = |(row, k): (usize, usize)| (row * 16 + k) as f64 - 100.0;
    let b = |(k, column): (usize, usize)| ((k * 8 + column) * 37 % 128) as f64;
    let c = |(row, column): (usize, usize)| (row * 8 + column) as f64 / 4.0;
    for (name, format) in [("bf16", Format::Bf16), ("f16", Format::F16)] {
        let pair = |low, high| {
            (format.narrow(low, Rounding::Nearest) | format.narrow(high, Rounding::Nearest) << 16)
                as u32
        };
        let mut input = Vec::new();
        for lane in 0..32 {
            input.extend(
                [0, 2, 4, 6].map(|i| pair(a(a_element(lane, i)), a(a_element(lane, i + 1)))),
            );
            input.extend([0, 1, 2, 3].map(|i| (c(c_element(lane, i)) as f32).to_bits()));
            input.extend(
                [0, 2, 0, 2].map(|i| pair(b(b_element(lane, i)), b(b_element(lane, i + 1)))),
            );
        }
        for i in 0..4 {
            let body = format!(
                "mad.wide.u32 %d0, %t, 48, %in; ld.global.v4.u32 {{%r1, %r2, %r3, %r4}}, [%d0];
                ld.global.v4.u32 {{%r5, %r6, %r7, %r8}}, [%d0+16]; ld.global.v2.u32 {{%r9, %r10}}, [%d0+32];
                mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {{%r5, %r6, %r7, %r8}},
                    {{%r1, %r2, %r3, %r4}}, {{%r9, %r10}}, {{%r5, %r6, %r7, %r8}};
                mov.b32 %r0, %r{};",
                5 + i
            );
            for (lane, bits) in
                run_on(&mut gpu(&[]), 32, &input, &body).unwrap().into_iter().enumerate()
            {
                let (row, column) = c_element(lane, i);
                let product: f64 = (0..16).map(|k| a((row, k)) * b((k, column))).sum();
                assert_eq!(f64::from(f32::from_bits(bits)), product + c((row, column)));
            }
        }
    }
}

#[test]
fn ldmatrix_gives_each_group_of_four_lanes_a_row_or_a_column() {
    // Element e of the tile holds e, and lane t gives the address of its row 31 - t.
    let fill =
        "mov.u32 %r8, tile; mad.lo.u32 %r9, %t, 16, %r8; mad.lo.u32 %r1, %t, 0x80008, 0x10000;
        add.u32 %r2, %r1, 0x20002; add.u32 %r3, %r2, 0x20002; add.u32 %r4, %r3, 0x20002;
        st.shared.v4.u32 [%r9], {%r1, %r2, %r3, %r4}; bar.warp.sync -1;
        sub.u32 %r9, 31, %t; mad.lo.u32 %r9, %r9, 16, %r8;";
    for (count, results, matrix) in
        [("x1", "%r0", 0), ("x2", "%r1, %r0", 1), ("x4", "%r1, %r2, %r0, %r3", 2)]
    {
        let element = |row: u32, column: u32| (31 - (matrix * 8 + row)) * 8 + column;
        let load = |trans| {
            format!(
                "{fill} ldmatrix.sync.aligned.m8n8.{count}{trans}.shared.b16 {{{results}}}, [%r9];"
            )
        };
        assert_each(32, &load(""), |t| {
            element(t / 4, t % 4 * 2) | element(t / 4, t % 4 * 2 + 1) << 16
        });
        assert_each(32, &load(".trans"), |t| {
            element(t % 4 * 2, t / 4) | element(t % 4 * 2 + 1, t / 4) << 16
        });
    }
}

#[test]
fn strides_are_counted_as_uncoalesced_accesses_and_bank_conflicts() {
    for (stride, expected) in [(4, (0, 0)), (16, (1, 3))] {
        let mut gpu = gpu(&[("GPU_SIM_STATS", "unused.json")]);
        let body = format!(
            "mad.wide.u32 %d0, %t, {stride}, %in; ld.global.u32 %r0, [%d0];
            mov.u32 %r1, tile; mad.lo.u32 %r1, %t, {stride}, %r1; st.shared.u32 [%r1], %r0;"
        );
        run_on(&mut gpu, 32, &[0; 128], &body).unwrap();
        let counters = &gpu.statistics.kernels["test"];
        assert_eq!((counters.uncoalesced_accesses, counters.bank_conflicts), expected);
        assert_eq!(counters.global_bytes, 256);
    }
}

#[test]
fn a_sector_moves_once_in_each_direction_of_each_launch() {
    let mut gpu = gpu(&[("GPU_SIM_STATS", "unused.json")]);
    let body = "mad.wide.u32 %d0, %t, 8, %in; ld.global.u32 %r0, [%d0]; bar.sync 0;
        ld.global.u32 %r1, [%d0+4]; st.global.u32 [%d0], %r1;";
    for launches in 1..=2 {
        run_on(&mut gpu, 32, &[0; 64], body).unwrap();
        let counters = &gpu.statistics.kernels["test"];
        // Besides the input, the 32 results are written.
        assert_eq!(counters.moved_bytes, launches * (2 * 256 + 128));
        assert_eq!(counters.barriers, launches);
    }
}
