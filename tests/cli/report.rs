//! The page of `inspect --html`.

use qconv_format::{Manifest, Section};

use crate::calibration::with_small_source;
use crate::*;

#[test]
fn the_page_names_its_model_and_ranks_tensors_by_the_divergence_that_quantize_predicted() {
    let user = with_small_source();
    // With this codec no fixed rule can win over the measured sensitivities.
    user.run(&format!("quantize source -o a&b --bits 5 --codec trellis {QUICKLY}"));
    let [page, _] = user.run("inspect --html");
    assert!(page.contains("<h1>a&amp;b</h1>"));
    let tensors = Manifest::read(user.path("a&b")).unwrap().tensors;
    let costs = tensors.iter().filter(|tensor| tensor.section != Section::Mtp).filter_map(|it| it.predicted_kld());
    let most = format!("{:.1e} nats", costs.max_by(f64::total_cmp).unwrap());
    let first = page.split_once("<li><b>").unwrap().1;
    let name = first.strip_prefix(&format!("{most}</b>")).unwrap().split(' ').next().unwrap();
    assert!(tensors.iter().any(|tensor| tensor.name.starts_with(name) && tensor.reason.contains(&most)));
}
