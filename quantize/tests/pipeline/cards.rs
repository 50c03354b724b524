//! Jobs on several devices, and on emulated CUDA cards.

use std::collections::BTreeSet;
use std::fs;

use qconv_convert::Outline;
use qconv_format::Artifact;
use qconv_kernels::{Device, Regularization, Search};
use qconv_quantize::{CardBytes, EvaluationText, Quantization, evaluate};
use qconv_test_cards::emulated;

use crate::*;

type Devices = Vec<Arc<dyn Device>>;

fn devices(cards: Vec<impl Device + 'static>) -> Devices {
    cards.into_iter().map(|card| Arc::new(card) as _).collect()
}

impl Trial {
    /// The checksums of the artifact's files.
    fn run_on(&mut self, devices: &[Arc<dyn Device>]) -> String {
        (self.job.device, self.job.destination) =
            (devices[0].clone(), self.folder.path().join(devices.len().to_string()));
        Quantization::new(&self.job, &devices[1..]).unwrap().run().unwrap();
        fs::read_to_string(self.job.destination.join("SHA256SUMS")).unwrap()
    }
}

#[test]
fn helpers_change_no_byte() {
    let processors = devices(vec![Cpu::new(1), Cpu::new(1), Cpu::new(1)]);
    for (target, effort) in [(Target::Bits(4.0), Effort::Fast), (Target::Type(DType::Q4_0), Effort::Normal)] {
        let mut trial = Trial::new(everything(), target, effort);
        assert_eq!(trial.run_on(&processors), trial.run_on(&processors[..1]));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn probe() {
    emulated("86:256").run(|cards| {
        let cards = devices(cards);
        let which = std::env::var("M").unwrap();
        let source = if which == "moe" { shared("tiny-moe") } else { fixture() };
        let make = || Trial::new(source.clone(), Target::Type(DType::Q4K), Effort::Normal);
        let (mut a, mut b) = (make(), make());
        let t = std::time::Instant::now();
        a.job.progress = Arc::new(move |e| println!("{:?} {e:?}", t.elapsed()));
        let needs = CardBytes::to_quantize(&*source, &a.job.recipe).unwrap();
        cards[0].reserve(needs.lead).unwrap();
        a.run_on(&cards);
        println!("{needs:?} {:?}", cards[0].memory());
        b.run_on(&devices(vec![Cpu::new(1)]));
        for x in [&a, &b] {
            let art = Artifact::open(&x.job.destination).unwrap();
            println!("{:?}", Manifest::read(&x.job.destination).unwrap().quality);
            println!("{:?}", evaluate(&b.job.device, &art, &*source, &EvaluationText::default(), &b.job.progress));
        }
    });
}

fn real_configs() -> Vec<Outline> {
    let folder = PathBuf::from(std::env::var_os("QCONV_SHARED").expect("set QCONV_SHARED")).join("reference/qwen35");
    let folders = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    folders.map(|folder| Outline::open(folder).unwrap()).collect()
}

/// Whole matrices and the longest batch, which bound the slabs and batches that a job uses.
#[test]
#[ignore = "needs NVRTC and QCONV_SHARED"]
fn every_solver_launch_of_every_real_config_is_within_the_drivers_limits() {
    emulated("60:65536,120:65536").with("EMULATED_EXECUTE", "0").run(|cards| {
        let specs = real_configs().into_iter().flat_map(|source| source.architecture().tensors());
        let shapes = specs.filter(|spec| spec.role.is_quantizable()).map(|spec| spec.weight_shape());
        let shapes: BTreeSet<_> = shapes.map(|shape| (shape.columns, shape.rows)).collect();
        assert!(shapes.contains(&(17_408, 5120)) && shapes.contains(&(5120, 248_320)));
        for card in devices(cards) {
            shapes.iter().for_each(|&(columns, rows)| launch_everything(&*card, rows, columns));
        }
    });
}

fn launch_everything(card: &dyn Device, rows: usize, columns: usize) {
    card.reserve(48 << 30).unwrap();
    let (mut inputs, mut weights) = (card.zeros(32_768, columns), card.zeros(rows, columns));
    let (mut gram, mut squares) = (card.zeros(columns, columns), card.zeros(1, columns));
    card.scale_rows(&mut inputs, &[1.0; 32_768]);
    card.add_column_squares(&mut squares, &inputs);
    card.add_gram(&mut gram, &inputs);
    card.add_cross(&mut gram, &inputs, &inputs);
    card.row_rms(&card.product(&card.zeros(384, columns), &weights));
    card.scale_columns(&mut weights, &vec![1.0; columns]);
    let factor = card.factorize(&gram, &[DType::Q2K], Regularization::default()).unwrap();
    let solved = card.solve(&weights, &factor);
    card.add_scaled(&mut weights, 1.0, &solved);
    card.round_with_feedback(&weights, DType::Q2K, &factor, Search::Thorough).unwrap();
    card.round(&weights, DType::Q2K, Some(&squares), Search::Quick).unwrap();
    card.sum_of_squares(&weights, Some(&card.diagonal(&gram))).unwrap();
}

#[test]
#[ignore = "needs QCONV_SHARED"]
fn the_35b_mixture_and_the_27b_are_quantized_in_8_gib() {
    let mut checked = 0;
    for source in real_configs() {
        let weights: usize = source.architecture().tensors().iter().map(TensorSpec::elements).sum();
        for effort in [Effort::Fast, Effort::Normal, Effort::Max] {
            let bytes = CardBytes::to_quantize(&source, &Recipe { effort, ..Recipe::default() }).unwrap();
            let [lead, helper] = [bytes.lead, bytes.helper].map(|bytes| bytes as f64 / f64::from(1 << 30));
            println!("{:.1}B at {effort}: {lead:.2} GiB, and {helper:.2} GiB on a helper", weights as f64 / 1e9);
            if (20..40).contains(&(weights / 1_000_000_000)) {
                // The driver keeps half a GiB.
                assert!(lead < 7.5 && helper < lead);
                checked += 1;
            }
        }
    }
    assert!(checked >= 3 * 5);
}
