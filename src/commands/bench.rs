//! `qconv bench`.

use std::sync::Arc;

use anyhow::Result;
use qconv_model::Tokenizer;
use qconv_model::plan::Needs;
use qconv_serve::bench::{self, BenchOptions};

use super::{Common, load};
use crate::arguments::Bench;
use crate::output::{Table, print_json};

pub(super) fn bench(common: &Common, Bench { decoding, prefill, decode, prompt }: Bench) -> Result<()> {
    let source = load::source(&decoding)?;
    let (tensors, draft, kv_type) = (source.tensors(), decoding.draft, decoding.cards.kv_cache);
    let prompt = prompt.map(|text| Tokenizer::from_source(&*tensors)?.encode_prompt(&text)).transpose()?;
    let options = BenchOptions { prefill, decode, draft, kv_type, prompt: prompt.unwrap_or_default() };
    let context = Some(options.context().min(tensors.architecture().context_length));
    let needs = Needs { context, parallel: bench::STREAMS, prompt_cache: 0, ..Needs::default() };
    let (model, _) = load::model(common, &source, tensors.architecture(), &decoding, needs)?;
    let device = model.device_names();
    let report = bench::run(Arc::new(model), options)?;
    if common.json {
        let mut fields = serde_json::to_value(&report)?;
        fields["device"] = device.into();
        return print_json(&fields);
    }
    let accepted = report.draft_acceptance.map(|share| format!(", {:.0}% accepted", 100.0 * share)).unwrap_or_default();
    Table::default()
        .add("device", device)
        .add("prefill", format_args!("{:.1} tokens/s over {prefill}", report.prefill_tokens_per_s))
        .add("decode", format_args!("{:.1} tokens/s over {decode}", report.decode_tokens_per_s))
        .add(
            "with drafts",
            format_args!("{:.1} tokens/s at --draft {draft}{accepted}", report.draft_decode_tokens_per_s),
        )
        .add("three drafts", format_args!("cost {:.2} plain steps", report.draft_step_cost))
        .add("eight streams", format_args!("{:.2} times the tokens/s of one", report.eight_stream_speedup))
        .print()
}
