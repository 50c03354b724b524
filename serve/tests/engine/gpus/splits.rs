use qconv_convert::Checkpoint;
use qconv_cuda::Cuda;
use qconv_format::TensorSource;
use qconv_kernels::Rank;
use qconv_model::Placement;
use qconv_test_gpus::{emulated, is_exhaustive};

use super::connected;
use crate::placement::*;
use crate::support::*;

/// Each model has every boundary, and each boundary is tried with and without peer access.
#[test]
#[ignore = "needs NVRTC and QCONV_SHARED"]
fn a_layer_split_at_any_boundary_gives_one_gpus_logits_bit_for_bit() {
    for peers in [0, 1] {
        emulated("86:96,86:64,86:48").with("EMULATED_PEERS", &peers.to_string()).or_real(|gpus| {
            let devices = connected(gpus);
            for (turn, name) in [(peers, "tiny-dense"), (1 - peers, "tiny-moe")] {
                let source = Cached::new(Quantized::gguf(Checkpoint::open(shared(name)).unwrap()));
                let expected = logits(&load_on(devices[0].clone(), &source));
                let layers = source.architecture().layers.len();
                let on_two = (0..layers).map(|first| (first, layers));
                let on_three = (1..layers).flat_map(|first| (first + 1..layers).map(move |second| (first, second)));
                let (skipped, step) = if is_exhaustive() { (0, 1) } else { (turn, 2) };
                for (first, second) in on_two.chain(on_three).skip(skipped).step_by(step) {
                    let device_of = |layer| usize::from(layer >= first) + usize::from(layer >= second);
                    let placement =
                        Placement { piece_rows: Some(9), ..Placement::by_layer(source.architecture(), device_of) };
                    assert!(
                        logits(&load_placed(&devices, &placement, &source)) == expected,
                        "{name} at {first}, {second}"
                    );
                }
            }
        });
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn unlike_gpus_agree_under_every_placement() {
    for (peers, has_experts) in [("0", false), ("1", true)] {
        let sources = [has_experts, !has_experts].map(many_heads);
        let sources = &sources[..if is_exhaustive() { 2 } else { 1 }];
        emulated("86:96,70:64,60:48")
            .with("EMULATED_PEERS", peers)
            .or_real(|gpus| check_every_placement(&connected(gpus), sources));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn unlike_gpus_agree_on_trellis_types_when_split_or_offloaded() {
    emulated("86:96,70:64").or_real(|gpus| check_trellis_placements(&connected(gpus), true));
}

#[test]
#[ignore = "needs NVRTC and QCONV_SHARED"]
fn the_tiny_models_agree_on_unlike_gpus_and_the_cpu() {
    emulated("75:96,60:64").or_real(|gpus| {
        let devices = connected(gpus);
        for name in ["tiny-dense", "tiny-moe"] {
            let source = Cached::new(Quantized::gguf(Checkpoint::open(shared(name)).unwrap()));
            let placement = Placement::by_layer(source.architecture(), |layer| layer % 3);
            let error = relative_error(&logits(&load_placed(&devices, &placement, &source)), &logits(&load(&source)));
            assert!(error <= TOLERANCE, "{name}: {error}");
        }
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn links_are_direct_only_where_that_is_possible_and_sound() {
    for (peers, fault, expected) in [
        ("0", "sticky:999999", (false, false)),
        ("1", "sticky:999999", (true, false)),
        ("1", "link-zeros", (false, true)),
        ("1", "peer-read-zeros", (false, true)),
    ] {
        emulated("86:64,70:64").with("EMULATED_PEERS", peers).with("EMULATED_FAULT", fault).run(|gpus| {
            let reports = Cuda::connect(&[&gpus[0], &gpus[1]]).unwrap();
            assert_eq!(reports.iter().map(|link| (link.is_direct, link.is_faulty)).collect::<Vec<_>>(), [expected; 2]);
        });
    }
}

/// Sums in a row, so that memory is reused while others may still read it. The parts differ so much in size that any
/// other order gives other bits. The last sum takes two rounds through the host.
#[test]
#[ignore = "needs NVRTC"]
fn every_gpu_adds_the_parts_in_one_order() {
    for peers in ["0", "1"] {
        emulated("90:32,70:32,60:32").with("EMULATED_PEERS", peers).or_real(|gpus| {
            let devices = connected(gpus);
            let random = &mut fastrand::Rng::with_seed(1);
            devices.iter().for_each(|device| device.reserve(16 << 20).unwrap());
            let teams: [&[usize]; 6] = [&[0, 1, 2], &[0, 1, 2], &[0, 1, 2], &[0, 3], &[1, 1], &[2, 0]];
            for (team, (count, sums)) in teams.into_iter().zip([(300, 4); 5].into_iter().chain([(1_050_000, 1)])) {
                let mut expected = vec![0f32; count];
                let mut found: Vec<_> = team.iter().map(|&index| devices[index].zeros(1, count)).collect();
                for _ in 0..sums {
                    let ranks = team.iter().zip(&mut found).map(|(&index, sum)| {
                        let part: Vec<_> =
                            (0..count).map(|_| (random.f32() - 0.5) * (1 << random.u32(..20)) as f32).collect();
                        expected.iter_mut().zip(&part).for_each(|(sum, value)| *sum += value);
                        Rank { device: &*devices[index], sum, part: Some(devices[index].upload(1, count, part)) }
                    });
                    devices[team[0]].all_reduce(ranks.collect()).unwrap();
                }
                for (&index, sum) in team.iter().zip(&found).rev() {
                    assert!(devices[index].download(sum).unwrap() == expected, "device {index} of {team:?}");
                }
            }
        });
    }
}
