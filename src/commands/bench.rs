//! `qconv bench`.

use std::sync::Arc;

use qconv_convert::synthetic::{QuantizedSynthetic, Synthetic};
use qconv_error::{Result, bail, invalid};
use qconv_format::TensorSource;
use qconv_kernels::DType;
use qconv_model::{Model, Tokenizer};
use qconv_runtime::{ModelOptions, OpenedModel, load_weights};
use qconv_serve::bench::{self, BenchOptions, Cost};
use qconv_serve::engine::Draft;
use serde_json::json;

use super::Common;
use crate::arguments::Bench;
use crate::output::Table;
use crate::settings;

/// What is timed: a stored model, or random weights.
struct Subject {
    tensors: Arc<dyn TensorSource>,
    source: Option<OpenedModel>,
}

impl Subject {
    fn load(&self, options: ModelOptions, common: &Common) -> Result<Model> {
        let absent_flags = &["--context", "--parallel", "--draft"];
        let options = ModelOptions { image_tokens: Some(0), prompt_cache: Some(0), absent_flags, ..options };
        let (model, _) = load_weights(&*self.tensors, self.source.as_ref(), &options, common)?;
        self.source.iter().for_each(settings::remember);
        Ok(model)
    }
}

pub(super) fn bench(common: &Common, arguments: Bench) -> Result<()> {
    let options = arguments.flags.options(&common.hardware)?;
    let subject = if let Some(shape) = arguments.generated {
        let weights = Synthetic::new(shape.architecture(arguments.layers), 0);
        let tensors = Arc::new(QuantizedSynthetic::new(weights, arguments.dtype.unwrap_or(DType::Q4K))?);
        Subject { tensors, source: None }
    } else {
        let source = OpenedModel::open(
            settings::model(arguments.flags.model.as_deref())?,
            options.key.as_ref(),
            &options.companions,
            common,
        )?;
        Subject { tensors: source.tensors.clone(), source: Some(source) }
    };
    let run = if arguments.rows.is_empty() { through_engine } else { by_rows };
    run(common, &subject, options, arguments)
}

fn through_engine(common: &Common, subject: &Subject, loading: ModelOptions, arguments: Bench) -> Result<()> {
    let Bench { prefill, decode, prompt, .. } = arguments;
    let ModelOptions { draft, kv_type, .. } = loading;
    let tensors = &*subject.tensors;
    let prompt = prompt.map(|text| Tokenizer::from_source(tensors)?.encode_prompt(&text, None)).transpose()?;
    let options = BenchOptions { prefill, decode, draft, kv_type, prompt: prompt.unwrap_or_default() };
    let context = Some(options.context().min(tensors.architecture().context_length));
    // The cost of three drafts is measured whatever --draft is, so the MTP head is always loaded.
    let loading = ModelOptions { context, parallel: Some(bench::STREAMS), draft: Draft::Auto, ..loading };
    let model = subject.load(loading, common)?;
    let device = model.device_names();
    let mean_depth = options.lead_in() + decode / 2;
    let report = bench::run(Arc::new(model), options)?;

    let cost = Cost::of(tensors, kv_type);
    let flops_per_s = cost.flops(prefill, 0) / prefill as f64 * report.prefill_tokens_per_s;
    let bytes_per_s = cost.token_bytes(mean_depth) as f64 * report.decode_tokens_per_s;
    let mut fields = serde_json::to_value(&report)?;
    fields["prefill_flops_per_s"] = flops_per_s.into();
    fields["decode_bytes_per_s"] = bytes_per_s.into();
    fields["device"] = device.clone().into();
    let accepted = report.draft_acceptance.map(|share| format!(", {:.0}% accepted", 100.0 * share)).unwrap_or_default();
    let teraflops = flops_per_s / 1e12;
    let gigabytes = bytes_per_s / 1e9;
    let mut table = Table::default();
    table
        .add("device", device)
        .add("prefill", format!("{:.1} tokens/s over {prefill}, {teraflops:.2} TFLOP/s", report.prefill_tokens_per_s))
        .add("decode", format!("{:.1} tokens/s over {decode}, {gigabytes:.1} GB/s", report.decode_tokens_per_s))
        .add("with drafts", format!("{:.1} tokens/s at --draft {draft}{accepted}", report.draft_decode_tokens_per_s))
        .add("three drafts", format!("cost {:.2} plain steps", report.draft_step_cost))
        .add("eight streams", format!("{:.2} times the tokens/s of one", report.eight_stream_speedup));
    common.print(fields, table)
}

fn by_rows(common: &Common, subject: &Subject, loading: ModelOptions, Bench { rows, depth, .. }: Bench) -> Result<()> {
    let tensors = &*subject.tensors;
    let kv_type = loading.kv_type;
    let depth = depth.unwrap_or(0) as usize;
    let most_rows = rows.iter().copied().max().unwrap_or(1);
    let context = depth + most_rows;
    let limit = tensors.architecture().context_length;
    if context > limit {
        bail!(invalid!(
            "{context} tokens do not fit in the model's context of {limit}",
            hint = "lower --depth or --rows"
        ));
    }
    // The plan must hold the page that stands for the earlier tokens.
    let prefill_chunk = Some(most_rows.max(qconv_kernels::PAGE_TOKENS));
    let loading = ModelOptions { context: Some(context), parallel: Some(1), prefill_chunk, ..loading };
    let model = subject.load(ModelOptions { draft: Draft::Fixed(0), ..loading }, common)?;

    let cost = Cost::of(tensors, kv_type);
    let device = model.device_names();
    let token_bytes = cost.token_bytes(depth);
    let mut steps = Vec::new();
    let mut text =
        format!("on {device}, after {depth} tokens, where one more needs {:.3} GB:\n", token_bytes as f64 / 1e9);
    text += "  rows         ms   tokens/s    TFLOP/s\n";
    for (&rows, seconds) in rows.iter().zip(bench::step_seconds(&model, kv_type, depth, &rows)?) {
        let flops = cost.flops(rows, depth);
        steps.push(json!({"rows": rows, "seconds": seconds, "flops": flops}));
        let teraflops = flops / seconds / 1e12;
        text += &format!("{rows:6} {:10.2} {:10.1} {teraflops:10.3}\n", 1e3 * seconds, rows as f64 / seconds);
    }
    common.print(json!({"device": device, "depth": depth, "token_bytes": token_bytes, "steps": steps}), text)
}
