use std::io::Cursor;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use qconv_convert::Checkpoint;
use qconv_cuda::Cuda;
use qconv_format::TensorSource;
use qconv_kernels::{DType, KvType};
use qconv_model::plan::{MemoryPlan, Saving, ServingNeeds};
use qconv_model::vision::DEFAULT_TOKENS;
use qconv_model::{LoadOptions, Model};
use qconv_serve::engine::{Draft, Usage};
use qconv_serve::{Delta, Service};
use qconv_test_gpus::{emulated, events, is_exhaustive};
use serde_json::{Value, json};

use super::hollow::Hollow;
use super::reserved;
use crate::plan::tight_needs;
use crate::support::{expected, real, shared};

#[test]
#[ignore = "needs NVRTC and QCONV_SHARED"]
fn an_image_matches_on_a_gpu() {
    emulated("86:256").or_real(|mut gpus| crate::vision::check_both_models(Arc::new(gpus.remove(0))));
}

/// Serves the requests as planned, with the tokenizer and template of `texts`. No GPU may take more than its plan.
fn serve(
    gpus: Vec<Cuda>,
    source: &dyn TensorSource,
    texts: &dyn TensorSource,
    needs: &ServingNeeds,
    requests: &[Value],
) -> (MemoryPlan, Vec<(Delta, Usage)>) {
    let (devices, plan, config) = reserved(gpus, source, needs, Draft::Fixed(3));
    let before = events().len();
    let mut model = Model::load_placed(devices.clone(), &plan.placement, source, LoadOptions::default()).unwrap();
    model.load_tower(source, needs.image_tokens).unwrap();
    let service = Service::new("any", Arc::new(model), texts, config).unwrap();
    let generations: Vec<_> = requests.iter().map(|request| service.chat(request).unwrap()).collect();
    let replies = generations.into_iter().map(|mut generation| {
        let mut reply = Delta::default();
        generation.by_ref().for_each(|update| reply.append(update.unwrap().delta));
        (reply, generation.usage())
    });
    let replies = replies.collect();
    for (gpu, planned) in devices.iter().zip(&plan.devices) {
        let planned = planned.total();
        let needed = gpu.memory().unwrap().peak;
        println!("{}: planned {planned}, needed {needed}", gpu.name());
        assert!(needed <= planned);
    }
    assert!(events()[before..].iter().all(|event| event["event"] != "alloc"));
    (plan, replies)
}

#[test]
#[ignore = "needs NVRTC and QCONV_SHARED"]
fn an_image_gets_its_reply_on_two_unequal_gpus_with_a_q8_cache_and_drafts() {
    emulated("86:40,70:24").traced(|gpus| {
        let source = Checkpoint::open(shared("tiny-moe")).unwrap();
        let chats: Vec<Value> = expected(&shared("tiny-moe"), "chats.json");
        let chat = chats.iter().find(|chat| chat["name"] == "image").unwrap();
        let needs = ServingNeeds {
            context: Some(128),
            parallel: Some(1),
            kv_type: KvType::Q8,
            image_tokens: 77,
            prefill_rows: Some(128),
            prompt_cache: 4 << 20,
            ..ServingNeeds::default()
        };
        let (plan, replies) = serve(gpus, &source, &source, &needs, std::slice::from_ref(&chat["request"]));
        assert!(plan.devices.len() == 2 && plan.devices.iter().all(|gpu| gpu.weights > 0), "{plan:?}");
        assert_eq!(replies[0].0.content, chat["message"]["content"]);
        assert_eq!(replies[0].1.accepted, chat["mtp"]["3"]["accepted"]);
    });
}

fn with_image(height: u32, text: &str) -> Value {
    let mut file = Cursor::new(Vec::new());
    image::GrayImage::new(2048, height).write_to(&mut file, image::ImageFormat::Png).unwrap();
    let url = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file.get_ref()));
    let content = json!([{"type": "text", "text": text}, {"type": "image_url", "image_url": url}]);
    json!({"messages": [{"role": "user", "content": content}], "max_tokens": 6})
}

/// The GPUs only check launches and count memory. With a short prefill chunk, the tower is what needs the most.
#[test]
#[ignore = "needs NVRTC and QCONV_SHARED"]
fn the_plan_has_room_for_the_largest_images_at_real_sizes() {
    for (name, gpus) in [("Qwen3.6-35B-A3B", "86:8192,70:4096"), ("Qwen3.5-0.8B", "75:2048")] {
        emulated(gpus).with("EMULATED_EXECUTE", "0").traced(|gpus| {
            let mut architecture = real(name);
            architecture.layers.truncate(4);
            architecture.vision.as_mut().unwrap().depth = 3;
            let needs = ServingNeeds {
                context: Some(4096),
                parallel: Some(2),
                image_tokens: DEFAULT_TOKENS,
                prefill_rows: Some(256),
                ..ServingNeeds::default()
            };
            let source = Hollow(architecture, DType::Q4K);
            let texts = Checkpoint::open(shared("tiny-moe")).unwrap();
            let (_, replies) = serve(gpus, &source, &texts, &needs, &[with_image(256, ""), with_image(1024, "")]);
            assert!(replies[1].1.prompt > DEFAULT_TOKENS);
        });
    }
}

/// The whole model, with the largest image and a long text. `q3_k` has 3.44 bits, and the GPUs are smaller by about
/// what that saves against 3.54.
#[test]
#[ignore = "needs NVRTC and QCONV_SHARED"]
fn a_plan_with_savings_is_true() {
    emulated("86:10020,86:7990").with("EMULATED_EXECUTE", "0").traced(|gpus| {
        let source = Hollow(real("Qwen3.6-35B-A3B"), DType::Q3K);
        let texts = Checkpoint::open(shared("tiny-moe")).unwrap();
        let words = if is_exhaustive() { 52_000 } else { 3000 };
        let requests = [with_image(1024, &" a".repeat(words)), with_image(256, "")];
        let (plan, replies) = serve(gpus, &source, &texts, &tight_needs(), &requests);
        assert!(
            plan.savings.starts_with(&[Saving::HostEmbedding]) && plan.savings.contains(&Saving::SharedExperts),
            "{plan:?}"
        );
        assert!(plan.devices.len() == 2 && replies[0].1.prompt > DEFAULT_TOKENS + words);
    });
}
